"""The examples that no other test runs, each at a small size."""

import re

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from examples.corpus import sentences
from processes import PYTHON, ROOT, run

pytestmark = pytest.mark.newest


def example(name, *flags):
    return run(PYTHON, ROOT / "examples" / name, *flags)


def numbers(pattern, output):
    return [float(x) for x in re.findall(pattern, output)]


def test_demo():
    summary = example("demo.py").split("Summary")[1]
    assert summary.count("grad_clip 0.1 -> 0.2") == summary.count(": loss") == 2


def test_plain_loop():
    output = example("plain_loop.py")
    assert "lr 0.01 -> 0.005" in output and numbers(r"step 200: loss (\S+)", output)[0] < 0.3


@pytest.mark.parametrize("factor_by", ["last_two", "channels"])
def test_maml(factor_by):
    output = example("maml_resnet12.py", "--factor-by", factor_by, "--steps", 150)
    accuracy = numbers(r"accuracy (\S+)%", output)
    assert accuracy[-1] > accuracy[0] + 10


def test_auto_adam_plot(tmp_path):
    example("auto_adam_plot.py", "--published", "--steps", 20, "--out", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_t5_fine_tuning_gives_the_stock_optimizers_loss(tmp_path):
    words = ["<pad>", *dict.fromkeys(word for x in sentences(200) for word in x)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(tmp_path)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(words), decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    stock, fused = numbers(
        r"mean loss (\S+)", example("t5_finetune.py", "--model", tmp_path, "--steps", 8)
    )
    assert fused == pytest.approx(stock, abs=2e-4)
