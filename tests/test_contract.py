from optim_registry.testing import Contract
from settings import OPTIONS


class TestContract(Contract):
    optimizers = OPTIONS
