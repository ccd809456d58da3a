#!/usr/bin/env bash
# fairseq from preprocess to generate, with a resume. The task is to put back the vowels of English.
# Usage: fairseq_translation.sh FOLDER [UPDATES]
set -euo pipefail
work=$1 updates=${2:-600}
mkdir -p "$work"

PYTHONPATH=$(dirname "$0") python -c \
  'import corpus; print(*(" ".join(x[:8]) for x in corpus.sentences(3000)), sep="\n")' >"$work/all.en"
sed -E 's/\B[aeiou]//g' "$work/all.en" >"$work/all.src"
for language in src en; do
  head -n 40 "$work/all.$language" >"$work/valid.$language"
  tail -n +41 "$work/all.$language" >"$work/train.$language"
done
rm -rf "$work/data"
fairseq-preprocess -s src -t en --trainpref "$work/train" --validpref "$work/valid" --destdir "$work/data"

train() {
  fairseq-train "$work/data" --save-dir "$work/checkpoints" --arch transformer \
    --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 64 --decoder-embed-dim 64 \
    --encoder-ffn-embed-dim 128 --decoder-ffn-embed-dim 128 --encoder-normalize-before \
    --max-tokens 600 --num-workers 0 --no-epoch-checkpoints --log-format simple \
    --eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 10}' --optimizer adagrad_clip "$@"
}
train --lr 0.1 --adagrad-clip 0.5 --max-update $((updates / 2))
train --lr 0.05 --max-update "$updates" # the new rate wins, and the omitted clip is kept

fairseq-generate "$work/data" --path "$work/checkpoints/checkpoint_last.pt" --gen-subset valid \
  --beam 2 --max-len-b 10 --num-workers 0 --quiet
