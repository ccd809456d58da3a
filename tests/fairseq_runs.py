"""Train a tiny language model with fairseq's own entry point, in this process or in another."""

import logging
import shlex
from unittest import mock

import torch

MODEL = """--task language_modeling --arch transformer_lm --decoder-layers 1 --decoder-embed-dim 16
    --decoder-input-dim 16 --decoder-output-dim 16 --decoder-ffn-embed-dim 32 --dropout 0.1
    --decoder-attention-heads 2 --tokens-per-sample 16 --batch-size 8 --num-workers 0 --cpu
    --distributed-world-size 1 --no-epoch-checkpoints --log-format simple --log-interval 1"""


class Run:
    """A save folder. Each `train` goes on from the last checkpoint in it."""

    def __init__(self, data, folder, flags=""):
        self.data, self.folder, self.flags = data, folder, flags

    def arguments(self, flags, updates):
        words = shlex.split(f"{MODEL} {self.flags} {flags} --max-update {updates}")
        return [str(self.data), "--save-dir", str(self.folder), *words]

    def train(self, flags, updates, configure=lambda cfg: None):
        from fairseq import checkpoint_utils, options
        from fairseq.dataclass.utils import convert_namespace_to_omegaconf
        from fairseq_cli import train

        args = options.parse_args_and_arch(
            options.get_training_parser(), self.arguments(flags, updates)
        )
        cfg = convert_namespace_to_omegaconf(args)
        configure(cfg)
        vars(checkpoint_utils.save_checkpoint).pop("best", None)
        with mock.patch.object(logging.getLogger("fairseq"), "propagate", False):
            train.main(cfg)
        return self

    @property
    def saved(self):
        import fairseq  # noqa: F401 - once imported, its checkpoints load with weights_only

        return torch.load(self.folder / "checkpoint_last.pt")

    @property
    def weights(self):
        """Without the key biases: their gradient is rounding noise, which some rules amplify."""
        saved = self.saved["model"].items()
        return [x for k, x in saved if k.endswith(("weight", "bias")) and "k_proj.bias" not in k]

    @property
    def group(self):
        return self.saved["last_optimizer_state"]["param_groups"][0]

    def edit(self, **options):
        """Write options straight into the checkpoint: the reference for a changed flag."""
        saved = self.saved
        saved["last_optimizer_state"]["param_groups"][0].update(options)
        torch.save(saved, self.folder / "checkpoint_last.pt")
        return self
