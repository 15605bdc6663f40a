"""Some GGUFs have only the name of a chat format, for llama.cpp to look up."""

_CHATML = """
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# It has no system turn.
_GEMMA = """
{{- bos_token }}
{%- for message in messages if message.role != 'system' %}
    {{- '<start_of_turn>' + message.role | replace('assistant', 'model') + '\n' }}
    {{- message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

_MISTRAL_V7 = """
{%- set around = {
    'system': ['[SYSTEM_PROMPT]', '[/SYSTEM_PROMPT]'], 'user': ['[INST]', '[/INST]'], 'assistant': ['', '</s>']
} %}
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role not in around %}{{ raise_exception('a role must be system, user or assistant') }}{% endif %}
    {{- around[message.role][0] + 'SPACE' + message.content + around[message.role][1] }}
{%- endfor %}"""

NAMED_TEMPLATES = {
    "chatml": _CHATML,
    "gemma": _GEMMA,
    "mistral-v7": _MISTRAL_V7.replace("SPACE", " "),
    "mistral-v7-tekken": _MISTRAL_V7.replace("SPACE", ""),
}
