"""This module holds chat templates that were written for the tests.

They drop, misprint and refuse the same content as the published templates.
"""

_LLAMA = r"""
{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- set system = messages[0].content | trim if has_system else '' %}
{%- set state = namespace(left=messages[1:] if has_system else messages, pictures=false) %}
{%- for turn in state.left if turn.content is not string %}
    {%- for part in turn.content if part.type == 'image' %}{% set state.pictures = true %}{% endfor %}
{%- endfor %}
SYSTEM_RULE
{{- bos_token }}
{%- if has_system or not state.pictures %}
    {{- header('system') ~ 'Cutting Knowledge Date: December 2023\n' }}
    {{- 'Today Date: ' ~ date_string | default('26 Jul 2024') ~ '\n\n' ~ system ~ '<|eot_id|>' }}
{%- endif %}
{%- if tools is defined and tools is not none %}
    {%- if not state.left %}{{ raise_exception('tools need a first message') }}{% endif %}
    {{- header('user') ~ 'Functions: ' ~ tools | tojson ~ '\n\n' }}
    {{- state.left[0].content | trim ~ '<|eot_id|>' }}
    {%- set state.left = state.left[1:] %}
{%- endif %}
{%- for turn in state.left %}
    {%- if 'tool_calls' in turn %}
        {%- if turn.tool_calls | length != 1 %}{{ raise_exception('one call to a turn') }}{% endif %}
        {%- set call = turn.tool_calls[0].function %}
        {{- header('assistant') ~ {'name': call.name, 'parameters': call.arguments} | tojson }}
    {%- elif turn.role in ('tool', 'ipython') %}{{ header('ipython') ~ turn.content | tojson }}
    {%- elif turn.content is string %}{{ header(turn.role) ~ turn.content }}
    {%- else %}{{ header(turn.role) }}
        {%- for part in turn.content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}
    {%- endif %}
    {{- '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}
""".strip()
LLAMA = _LLAMA.replace("SYSTEM_RULE\n", "")
FIRST_LLAMA_VISION = _LLAMA.replace(
    "SYSTEM_RULE",
    "{%- if system and state.pictures %}{{ raise_exception('no system with images') }}{% endif %}",
)

# This template takes only lists of parts, as the first published one did.
SMOLVLM = r"""
{{- '<|im_start|>' }}
{%- for turn in messages %}
    {{- turn.role | capitalize ~ (':' if turn.content[0].type == 'image' else ': ') }}
    {%- for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}
    {{- '<end_of_utterance>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}
""".strip()

PHI = r"""
{%- for turn in messages %}{{ '<|' + turn.role + '|>\n' + turn.content + '<|end|>\n' }}{% endfor %}
{%- if add_generation_prompt and messages[-1].role != 'assistant' %}{{ '<|assistant|>\n' }}{% endif %}
""".strip()

# Qwen2.5-VL's processor template prints media and no tools, and its tokenizer's prints tools and no media.
QWEN_VISION = r"""
{%- set seen = namespace(image=0, video=0) %}
{%- if messages[0].role != 'system' %}
    {{- '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}
{%- endif %}
{%- for turn in messages %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' }}
    {%- for part in ([{'text': turn.content}] if turn.content is string else turn.content) %}
        {%- if part.type == 'image' or 'image' in part or 'image_url' in part %}
            {%- set seen.image = seen.image + 1 %}
            {{- ('Picture %d: ' % seen.image if add_vision_id else '') }}
            {{- '<|vision_start|><|image_pad|><|vision_end|>' }}
        {%- elif part.type == 'video' or 'video' in part %}
            {%- set seen.video = seen.video + 1 %}
            {{- ('Video %d: ' % seen.video if add_vision_id else '') }}
            {{- '<|vision_start|><|video_pad|><|vision_end|>' }}
        {%- else %}{{ part.text }}
        {%- endif %}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

QWEN_TEXT = r"""
{%- set has_system = messages[0].role == 'system' %}
{{- '<|im_start|>system\n' }}{{ messages[0].content if has_system else 'You are a helpful assistant.' }}
{%- if tools %}{{ '\n\nAt hand:\n<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>' }}{% endif %}
{{- '<|im_end|>\n' }}
{%- for turn in (messages[1:] if has_system else messages) %}
    {%- if turn.role == 'tool' %}
        {%- if loop.first or loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
        {{- '\n<tool_response>\n' }}{{ turn.content }}{{ '\n</tool_response>' }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
    {%- elif turn.role in ('system', 'user', 'assistant') %}
        {{- '<|im_start|>' + turn.role }}
        {{- '\n' + turn.content if turn.content or not turn.tool_calls else '' }}
        {%- for call in turn.tool_calls %}
            {{- '\n<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

# Like Llama 2's and many fine-tunes', this template takes only strings, in alternating turns, and no system.
ALTERNATING = r"""
{%- for turn in messages %}
    {%- if turn.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}
    {{- '[' + turn.role + '] ' + turn.content.strip() + '\n' }}
{%- endfor %}
""".strip()

# Qwen3's template drops earlier thinking, and content that is not a string. Qwen3-VL's takes tools and media.
_QWEN3 = r"""
{%- macro said(content) %}CONTENT{% endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- if has_system or tools %}
    {{- '<|im_start|>system\n' ~ (said(messages[0].content) if has_system else '') }}
    {%- if tools %}{{ '\n\n<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>' }}{% endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for turn in (messages[1:] if has_system else messages) %}
    {%- if turn.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' ~ said(turn.content) ~ '\n</tool_response><|im_end|>\n' }}
    {%- elif turn.role in ('user', 'assistant') %}
        {{- '<|im_start|>' ~ turn.role ~ '\n' ~ said(turn.content).split('</think>')[-1] }}
        {%- for call in turn.tool_calls %}
            {{- '\n<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}
""".strip()
QWEN3 = _QWEN3.replace("CONTENT", "{{ content if content is string else '' }}")
QWEN3_VISION = _QWEN3.replace(
    "CONTENT",
    "{% for part in ([{'type': 'text', 'text': content}] if content is string else content) %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|%s_pad|><|vision_end|>' % part.type }}"
    "{% endfor %}",
)

# Tool calls and results do not count as turns here. The system text and tools go into the last user turn.
MISTRAL = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- set turns = messages[1:] if has_system else messages %}
{%- for turn in turns if turn.role != 'tool' and not turn.tool_calls %}
    {%- if (turn.role == 'user') != loop.cycle(true, false) %}{{ raise_exception('take turns') }}{% endif %}
{%- endfor %}
{{- bos_token }}
{%- for turn in turns %}
    {%- if turn.role == 'user' %}
        {%- if tools and not turns[loop.index:] | selectattr('role', 'eq', 'user') | list %}
            {{- '[AVAILABLE_TOOLS] ' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}
        {%- endif %}
        {{- '[INST] ' + (messages[0].content + '\n\n' if has_system and loop.last else '') }}
        {{- turn.content + '[/INST]' }}
    {%- elif turn.tool_calls %}
        {%- for call in turn.tool_calls if call.id | length != 9 %}{{ raise_exception('id') }}{% endfor %}
        {{- '[TOOL_CALLS] ' ~ turn.tool_calls | map(attribute='function') | list | tojson ~ eos_token }}
    {%- elif turn.role == 'assistant' %}{{ ' ' + turn.content | trim + eos_token }}
    {%- elif turn.role == 'tool' %}
        {%- if turn.tool_call_id | length != 9 %}{{ raise_exception('id') }}{% endif %}
        {{- '[TOOL_RESULTS] ' ~ turn.content ~ '[/TOOL_RESULTS]' }}
    {%- else %}{{ raise_exception('no such role') }}
    {%- endif %}
{%- endfor %}
""".strip()

# This template has no system role or tools, requires alternating turns, and trims every text.
GEMMA = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- set system = messages[0].content if has_system else '' %}
{%- set system = system if system is string else system[0].text %}
{{- bos_token }}
{%- for turn in (messages[1:] if has_system else messages) %}
    {%- if (turn.role == 'user') != loop.cycle(true, false) %}{{ raise_exception('take turns') }}{% endif %}
    {{- '<start_of_turn>' ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\n' }}
    {{- system ~ '\n\n' if has_system and loop.first else '' }}
    {%- for part in ([{'text': turn.content}] if turn.content is string else turn.content) %}
        {{- '<start_of_image>' if part.type == 'image' else part.text | trim }}
    {%- endfor %}
    {{- '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}
""".strip()
