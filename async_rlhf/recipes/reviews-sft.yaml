# SFT teaches distilgpt2 to finish a film review's sentence and stop, as often warmly as coldly. It needs no GPU.
# It is the first stage of scripts/pipeline.sh. The data is model-written and model-labelled.
#
#   async-rlhf sft --recipe reviews-sft
algo: {name: sft}
model: {model_name_or_path: distilbert/distilgpt2}
adam: {lr: 1e-4}
data:
  dataset: async_rlhf/recipes/data/reviews-demonstrations.jsonl
  input_template: "{}"
  max_len: 64
train:
  batch_size: 32
  max_epochs: 1
ckpt:
  output_dir: runs/reviews-sft
