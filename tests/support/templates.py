"""Chat templates in the styles that published models have, for the tiny tokenizers."""

from tests.support.tiny import TEMPLATE

_SYSTEM_APART = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% set turns = messages[1:] if system is not none else messages %}"
)
_ALTERNATING = "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Take turns.') }}{% endif %}"

STYLES = {
    "plain": TEMPLATE,
    "default system prompt": (
        '{% if messages[0].role != \'system\' %}<s>system\nYou say """hi""" {{ \'{{\' }}\u00a0é.</s>\n{% endif %}'
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    ),
    "system in the first turn": (
        _SYSTEM_APART + "{% for m in turns %}" + _ALTERNATING + "{% if m.role == 'user' %}"
        "{% set text = '<<SYS>>' + system + '<</SYS>>' + m.content if loop.first and system else m.content %}"
        "{{ bos_token }}[INST] {{ text | trim }} [/INST]{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}"
        "{% endfor %}"
    ),
    "system in the last turn": (
        _SYSTEM_APART + "{{ bos_token }}{% for m in turns %}" + _ALTERNATING + "{% if m.role == 'user' %}[INST]"
        "{% if loop.last and system %}{{ system }}\n\n{% endif %}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
    "no system": (
        "{{ bos_token }}{% for m in messages %}" + _ALTERNATING + "<{{ 'model' if m.role == 'assistant' else 'user' }}>"
        "{{ m.content | trim }}</s>{% endfor %}{% if add_generation_prompt %}<model>{% endif %}"
    ),
    "dated": (
        _SYSTEM_APART + "{{ bos_token }}Today is {{ strftime_now('%d %b %Y, or %B (%m)') }}. {{ system or '' }}</s>"
        "{% for m in turns %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
    ),
    "thinking": (
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content.split('</think>')[-1].lstrip('\n') }}</s>{% endfor %}"
        "<s>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
    ),
}
# What it writes depends on the number of the turn, which no table of situations can say.
NUMBERED = "{% for m in messages %}[Round {{ loop.index }}] {{ m.content }}{% endfor %}"
