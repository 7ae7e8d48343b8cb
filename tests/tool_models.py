"""A byte-level tokenizer whose chat template knows tools and thoughts, in Qwen's manner."""

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
# Thoughts are shown only after the user's last message, and arguments are printed again with JSON's usual spaces.
TOOL_TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\nTools:' }}
    {%- for tool in tools %}{{ '\n' ~ (tool.function or tool) | tojson }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
    {{- '<|im_start|>' ~ m.role ~ '\n' }}
    {%- set text = m.content or '' %}
    {%- if m.role == 'assistant' %}
        {%- set thought, closed, answer = text.rpartition('</think>') %}
        {%- set thought = (m.reasoning_content or thought.replace('<think>', '')) | trim %}
        {%- set answer = answer.lstrip() if closed else answer %}
        {%- if thought and 'user' not in messages[loop.index:] | map(attribute='role') | list %}
            {{- '<think>\n' ~ thought ~ '\n</think>\n\n' }}
        {%- endif %}
        {{- answer }}
        {%- for call in m.tool_calls or [] %}
            {%- set f = call.function or call %}
            {{- '\n' if answer or not loop.first else '' }}
            {{- '<tool_call>\n' ~ {'name': f.name, 'arguments': f.arguments} | tojson ~ '\n</tool_call>' }}
        {%- endfor %}
    {%- elif m.role == 'tool' %}{{ '<tool_response>\n' ~ text ~ '\n</tool_response>' }}
    {%- else %}{{ text }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' ~ ('<think>\n' if open_thought else '') }}{% endif %}
""".strip()


def tool_tokenizer(*, markers=MARKERS, special=False, chat_template=TOOL_TEMPLATE):
    """A token for each byte, "ab" and each marker. Its pad, start and end tokens have the ids of testkit/tiny.py.

    The markers are ordinary added tokens, as Qwen's are, unless `special`. With `markers=()` they are spelt in bytes.
    A model for it is `save_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer))`.
    """
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    named = {"pad_token": "<|endoftext|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    tokens = [*named.values(), *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_tokens([AddedToken(marker, special=special, normalized=False) for marker in markers])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **named)
