# distilgpt2 serves film reviews, and learns from the thumbs that its users send. It needs no GPU.
#
#   export ASYNC_RLHF_API_KEY=$(python -c "import secrets; print(secrets.token_hex())")
#   async-rlhf serve --recipe sentiment-live
live: {enable: true}
actor:
  model_name_or_path: distilbert/distilgpt2
  adam: {lr: 5e-5}
data:
  max_len: 128
rollout:
  max_new_tokens: 24
ckpt:
  output_dir: runs/sentiment-live
