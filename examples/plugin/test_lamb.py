from optim_registry.testing import Contract


class TestLamb(Contract):
    optimizers = {"lamb": {"weight_decay": 0.01}}
