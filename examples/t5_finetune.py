"""Fine-tune T5 to fill a gap in a sentence, with the stock `adafactor` and with `adafactor_fused`.

The two give the same losses, up to rounding. google-t5/t5-small is downloaded.
"""

import argparse
import tempfile

import transformers
from corpus import sentences

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-t5/t5-small", help="a name or a folder")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
rows = [
    tokenizer(
        " ".join([*words[:2], "<extra_id_0>", *words[4:]]),
        text_target=" ".join(["<extra_id_0>", *words[2:4]]),
    )
    for words in sentences(1000)
]
for optim in ("adafactor", "adafactor_fused"):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.Seq2SeqTrainingArguments(
            folder,
            optim=optim,
            learning_rate=3e-4,
            max_steps=args.steps,
            save_strategy="no",
            report_to="none",
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        result = transformers.Seq2SeqTrainer(model, settings, collator, rows).train()
    print(
        f"{optim}: mean loss {result.training_loss:.4f} in {result.metrics['train_runtime']:.1f} s"
    )
