# SFT teaches a 135M chat model to call tools, from demonstrations of which half guess instead. It needs no GPU.
# The model's own chat template knows no tools, so it gets one that does, which is exported with it.
#
#   async-rlhf sft --recipe shop-sft
algo: {name: sft}
model: {model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}
adam: {lr: 1e-4}
data:
  dataset: async_rlhf/recipes/data/shop-calls.jsonl
  multiturn: true
  max_len: 160
  # Tools are shown by their signatures alone, since every token costs time on a CPU.
  tokenizer_chat_template: |-
    {%- if tools %}{{ '<|im_start|>system\nTools:' }}
      {%- for tool in tools %} {{ tool.function.name }}({{ tool.function.parameters.properties | join(', ') }})
      {%- endfor %}{{ '<|im_end|>\n' }}
    {%- endif %}
    {%- for message in messages %}
      {{- '<|im_start|>' ~ message.role ~ '\n' ~ (message.content or '') }}
      {%- for call in message.tool_calls or [] %}
        {%- set body = {'name': call.function.name, 'arguments': call.function.arguments} %}
        {{- '<tool_call>' ~ body | tojson ~ '</tool_call>' }}
      {%- endfor %}{{ '<|im_end|>\n' }}
    {%- endfor %}
    {%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
train:
  batch_size: 8
  max_epochs: 1
ckpt:
  output_dir: runs/shop-sft
