"""A character model on the stock Trainer. Note that nothing here imports optim_registry.

python examples/trainer_lm.py --output_dir runs/lm --optim adamp --max_steps 50
"""

import logging

from corpus import characters
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

logging.basicConfig(format="%(name)s: %(message)s")
logging.getLogger("optim_registry").setLevel(logging.INFO)  # shows the back end

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
sizes = {"vocab_size": 128, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
rows = [{"input_ids": row, "labels": row} for row in characters(64)]
Trainer(model, args, train_dataset=rows).train(args.resume_from_checkpoint)
