# A reward model learns from pairs to prefer the warm review, starting from the result of reviews-sft.
# The pairs are model-written and model-labelled.
#
#   async-rlhf rm --recipe reviews-rm
algo: {name: rm}
model: {model_name_or_path: runs/reviews-sft}
adam: {lr: 1e-4}
data:
  dataset: async_rlhf/recipes/data/reviews-pairs-train.jsonl
  max_len: 64
train:
  batch_size: 16
eval:
  dataset: async_rlhf/recipes/data/reviews-pairs-test.jsonl
ckpt:
  output_dir: runs/reviews-rm
