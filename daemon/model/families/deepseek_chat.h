/* Chat templates for DeepSeek-V3.2 and V4, whose repositories have a Python program in place of one. They have no place
 * for tools, so the client describes those. */
#pragma once

/* `thinks` is whether a reply reasons, and `asked` the place of the last user's message. */
#define DEEPSEEK_CHAT_START                                                                                            \
    "{%- set thinks = thinking if thinking is defined else enable_thinking is defined and enable_thinking -%}"         \
    "{%- set talk = namespace(asked=-1, used_tools=false) -%}"                                                         \
    "{%- for m in messages -%}"                                                                                        \
    "{%- if m.role == 'user' %}{% set talk.asked = loop.index0 %}{% endif -%}"                                         \
    "{%- if m.role == 'tool' %}{% set talk.used_tools = true %}{% endif -%}"                                           \
    "{%- endfor -%}"                                                                                                   \
    "{{ bos_token }}{{ messages | selectattr('role', 'eq', 'system') | join('\\n\\n', 'content') }}"                   \
    "{%- set turns = messages | rejectattr('role', 'eq', 'system') | list -%}"                                         \
    "{%- set current = turns | length - (messages[talk.asked + 1:] | rejectattr('role', 'eq', 'system') | list | "     \
    "length) -%}"

/* `empty` stands for the arguments of a call that has none. */
#define DEEPSEEK_CHAT_REPLY(keeps_reasoning, wrap, empty)                                                              \
    "{%- if thinks and " keeps_reasoning " %}<think>{{ m.reasoning_content or '' }}{% endif %}</think>{{ m.content }}" \
    "{%- if m.tool_calls %}{{ '\\n\\n' }}<｜DSML｜" wrap ">\n"                                                         \
    "{% for call in m.tool_calls %}<｜DSML｜invoke name=\"{{ call.function.name }}\">\n"                             \
    "{% for key, value in call.function.arguments | items %}"                                                          \
    "<｜DSML｜parameter name=\"{{ key }}\" string=\"{{ (value is string) | tojson }}\">"                             \
    "{{ value if value is string else value | tojson }}</｜DSML｜parameter>\n"                                       \
    "{% else %}{{ '" empty "' }}{% endfor %}</｜DSML｜invoke>\n"                                                     \
    "{% endfor %}</｜DSML｜" wrap ">{% endif %}<｜end▁of▁sentence｜>"

#define DEEPSEEK_CHAT_OPENING "{{ '<think>' if thinks else '</think>' }}"

#define DEEPSEEK_V32_CHAT                                                                                                \
    DEEPSEEK_CHAT_START                                                                                                  \
    "{%- for m in turns -%}"                                                                                             \
    "{%- set follows_tool = not loop.first and loop.previtem.role == 'tool' -%}"                                         \
    "{%- if m.role == 'user' %}<｜User｜>{{ m.content }}"                                                              \
    "{%- elif m.role == 'tool' %}{{ '' if follows_tool else '\\n\\n<function_results>' }}\n"                             \
    "<result>{{ m.content }}</result>{{ '\\n</function_results>' if loop.last or loop.nextitem.role != 'tool' }}"        \
    "{%- else %}{{ '\\n\\n' if follows_tool else '<｜Assistant｜>' }}" DEEPSEEK_CHAT_REPLY(                              \
        "loop.index0 >= current", "function_calls",                                                                      \
        "") "{%- endif %}{% endfor -%}"                                                                                  \
            "{%- if add_generation_prompt %}{{ '\\n\\n' if turns and turns[-1].role == 'tool' else '<｜Assistant｜>' " \
            "}}" DEEPSEEK_CHAT_OPENING "{% endif %}"

#define DEEPSEEK_V4_CHAT                                                                                               \
    DEEPSEEK_CHAT_START                                                                                                \
    "{%- for m in turns -%}"                                                                                           \
    "{%- if m.role == 'assistant' %}<｜Assistant｜>" DEEPSEEK_CHAT_REPLY(                                              \
        "(tools or talk.used_tools or loop.index0 >= current)", "tool_calls",                                          \
        "\\n") "{%- else %}{{ '<｜User｜>' if loop.first or loop.previtem.role == 'assistant' else '\\n\\n' }}"      \
               "{%- if m.role == 'tool' %}<tool_result>{{ m.content }}</tool_result>{% else %}{{ m.content }}{% "      \
               "endif -%}"                                                                                             \
               "{%- endif %}{% endfor -%}"                                                                             \
               "{%- if add_generation_prompt %}<｜Assistant｜>" DEEPSEEK_CHAT_OPENING "{% endif %}"
