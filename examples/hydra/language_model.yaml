# fairseq-hydra-train --config-dir examples/hydra --config-name language_model task.data=DATA
optimizer:
  _name: adagrad_clip
  adagrad_clip: 0.1
  weight_decay: 1e-4

optimization:
  lr: [0.1]
  max_update: 100

lr_scheduler:
  _name: fixed

task:
  _name: language_modeling
  data: ???
  tokens_per_sample: 32

dataset:
  max_tokens: 512
  num_workers: 0

criterion:
  _name: cross_entropy

model:
  _name: transformer_lm
  decoder_layers: 2
  decoder_embed_dim: 64
  decoder_input_dim: 64
  decoder_output_dim: 64
  decoder_ffn_embed_dim: 128

hydra:
  run:
    dir: runs/hydra
