# The built-in formats. docs/adding-a-format.md explains each key.
# Where two formats fit a template equally well, detection takes the earlier one.

# ---- One JSON object holds the name and the arguments

hermes:
  aliases:
    [qwen, qwen25, qwen2d5, qwen3, qwen3_json, qwen3-thinking, qwen-qwq, granite4, ripple, trinity, holo2,
     qwen3-vl-instruct, qwen3-vl-thinking]
  reasoning: &think {open: "<think>", close: "</think>"}
  call: &hermes-call {open: "<tool_call>\n", close: "\n</tool_call>", separator: "\n"}
  envelope: {}
  end: &chatml ["<|im_end|>", "<|endoftext|>", "<|end_of_text|>"]

ernie45:
  reasoning: *think
  answer: {open: ["<response>\n", "<response>"], close: ["\n</response>\n", "\n</response>", "</response>"]}
  call: *hermes-call
  envelope: {}
  end: "<|im_end|>"

# The model has no calls of its own, so it is taught hermes.
kimi-vl:
  aliases: [kimi]
  reasoning: {open: "◁think▷", close: "◁/think▷"}
  call: *hermes-call
  envelope: {}
  end: "<|im_end|>"

longcat:
  call: {open: "<longcat_tool_call>\n", close: "\n</longcat_tool_call>", separator: "\n"}
  envelope: {}

internlm:
  aliases: [interns1, intern-s1]
  reasoning: *think
  call: {open: ["<|action_start|><|plugin|>\n", "<|action_start|> <|plugin|>"], close: "<|action_end|>"}
  envelope: {arguments: [parameters, arguments]}
  end: *chatml

llama3-json:
  aliases: [llama3, llama4_json]
  section: {open: "<|python_tag|>"}
  call: {separator: "; "}
  envelope: {arguments: [parameters, arguments]}
  unmarked: true
  trim: false
  end: &llama ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"]

mistral-json:
  section: {open: "[TOOL_CALLS]", listed: true}
  envelope: {}
  trim: false
  ids: nine
  end: "</s>"

cohere:
  aliases: [cohere_command3, cohere_command4]
  reasoning: {open: "<|START_THINKING|>", close: "<|END_THINKING|>"}
  answer: {open: ["<|START_RESPONSE|>", "<|START_TEXT|>"], close: ["<|END_RESPONSE|>", "<|END_TEXT|>"]}
  section: {open: "<|START_ACTION|>", close: "<|END_ACTION|>", listed: true}
  envelope: {name: tool_name, arguments: parameters, index: tool_call_id}
  end: "<|END_OF_TURN_TOKEN|>"

command-r:
  section: {open: ["Action:\n```json\n", "Action: ```json"], close: "\n```", listed: true}
  envelope: {name: tool_name, arguments: parameters}
  end: "<|END_OF_TURN_TOKEN|>"

nemotron-json:
  reasoning: *think
  section: {open: "<TOOLCALL>", close: "</TOOLCALL>", listed: true}
  envelope: {}
  end: "<SPECIAL_12>"

apriel:
  reasoning: {open: "Here are my reasoning steps:\n", close: "[BEGIN FINAL RESPONSE]"}
  answer: {close: "[END FINAL RESPONSE]"}
  section: {open: "\n<tool_calls>", close: "</tool_calls>", listed: true}
  envelope: {}
  end: "<|end|>"

# With tools, the template asks the model to begin a plain answer with 助手： ("Assistant:").
hunyuan-a13b:
  reasoning: *think
  answer: {open: ["<answer>\n", "<answer>\n助手：", "<answer>", "助手："], close: ["\n</answer>", "</answer>"]}
  section: {open: "<tool_calls>", close: "</tool_calls>", listed: true}
  envelope: {}
  end: "<|eos|>"

minimax-m1:
  aliases: [minimax]
  reasoning: *think
  section: {open: "<tool_calls>\n", close: "\n</tool_calls>"}
  call: {separator: "\n"}
  envelope: {}
  end: "<end_of_sentence>"

granite3:
  aliases: [granite]
  reasoning: *think
  answer: {open: "<response>"}
  section: &granite-section {open: ["<|tool_call|>", "<tool_call>"], listed: true}
  envelope: {}
  end: ["<|end_of_text|>", "</response>", "</response><|end_of_text|>"]

granite32:
  reasoning:
    open: ["Here is my thought process:", "Here's my thought process:"]
    close: ["Here is my response:", "Here's my response:"]
  section: *granite-section
  envelope: {}
  end: "<|end_of_text|>"

granite-20b-fc:
  call: {open: "<function_call> ", separator: "\n"}
  envelope: {}
  end: "<|endoftext|>"

gigachat3:
  call: {open: ["<|function_call|>", "<|message_sep|>\n\nfunction call<|role_sep|>\n"]}
  envelope: {}
  end: ["<|message_sep|>", "</s>"]

apertus:
  aliases: [apertus2509]
  reasoning: {open: "<|inner_prefix|>", close: "<|inner_suffix|>"}
  section: {open: "<|tools_prefix|>", close: "<|tools_suffix|>", listed: true}
  envelope: {keyed: true}
  end: ["<|assistant_end|>", "<|tools_suffix|>"]

firefunction:
  aliases: [phi4_mini_json]
  section: {open: " functools", listed: true}
  envelope: {}
  end: ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"]

xlam:
  section: {listed: true}
  envelope: {}
  unmarked: true

# ---- A name, then a JSON object

deepseek-v3:
  aliases: [deepseekv3, deepseek-r1, cogito]
  reasoning: *think
  section: &deepseek-section {open: "<｜tool▁calls▁begin｜>", close: "<｜tool▁calls▁end｜>"}
  call:
    open: "<｜tool▁call▁begin｜>"
    head: ["function<｜tool▁sep｜>", $name, "\n```json\n"]
    close: ["\n```<｜tool▁call▁end｜>", "```\n<｜tool▁call▁end｜>"]
    separator: "\n"
  misspellings: [["```json", "```"], ["```<｜tool▁call▁end｜>", "<｜tool▁call▁end｜>"]]
  trim: false
  end: &deepseek "<｜end▁of▁sentence｜>"

deepseek-v31:
  aliases: [deepseekv31, deepseek3]
  reasoning: *think
  section: *deepseek-section
  call: {open: "<｜tool▁call▁begin｜>", head: [$name, "<｜tool▁sep｜>"], close: "<｜tool▁call▁end｜>"}
  trim: false
  end: *deepseek

kimi-k2:
  aliases: [kimi_k25]
  reasoning: *think
  section: {open: "<|tool_calls_section_begin|>", close: "<|tool_calls_section_end|>", drops_text: true}
  call:
    open: "<|tool_call_begin|>"
    head: [[functions.], $name, [":", $index], "<|tool_call_argument_begin|>"]
    close: "<|tool_call_end|>"
  trim: false
  ids: indexed
  end: "<|im_end|>"

# Engines call both of Mistral's forms `mistral`, so this one reads the older list too.
mistral:
  aliases: [ministral]
  reasoning: {open: "[THINK]", close: "[/THINK]"}
  section: {open: "[TOOL_CALLS]", listed: maybe, per_call: true}
  call: {head: [$name, ["[CALL_ID]", $id], ["[ARGS]"]]}
  envelope: {}
  trim: false
  ids: nine
  end: "</s>"

functionary-v31:
  call: {open: "<function=", head: [$name, ">"], close: "</function>"}
  end: *llama

functionary-v32:
  answer: {open: "all\n", close: ">>>all\n"}
  call: {open: ">>>", head: [$name, "\n"]}
  unmarked: true
  end: *llama

plamo3:
  reasoning: {open: "<|plamo:begin_think:plamo|>", close: "<|plamo:end_think:plamo|>"}
  section: {open: "<|plamo:begin_tool_requests:plamo|>", close: "<|plamo:end_tool_requests:plamo|>"}
  call:
    open: "<|plamo:begin_tool_request:plamo|>"
    head:
      - "<|plamo:begin_tool_name:plamo|>"
      - $name
      - "<|plamo:end_tool_name:plamo|>"
      - "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>"
    close: "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>"
  trim: false
  end: "<|plamo:tag|>"

# ---- A name, then a pair of tags for each argument

qwen-xml:
  aliases:
    [qwen3_coder, qwen3coder, qwen3_xml, qwen3_5, step3p5, interns2-preview, nemotron_v3, nemotron_3, qwen3.5,
     qwen4, step5, nanbeige, minicpmv, ornith, nemotron-3-nano, granite_toolcall_parser, granite_thinking_parser]
  reasoning: *think
  section: &qwen-section {open: "<tool_call>\n", close: "\n</tool_call>", optional: true, per_call: true}
  call: &function-tag {open: "<function=", head: [$name, ">\n"], close: "</function>", separator: "\n"}
  arguments:
    tagged: &qwen-tags {open: "<parameter=", key_end: ">", close: "</parameter>\n", padding: "\n", unclosed: line}
  misspellings: &attribute-style [["<function=", '<function name="'], ["<parameter=", "<parameter name="]]
  end: *chatml

mimo:
  reasoning: *think
  section: *qwen-section
  call: *function-tag
  arguments:
    tagged: {<<: *qwen-tags, padding: ""}
  misspellings: *attribute-style
  end: *chatml

zaya:
  aliases: [zaya_xml, zyphra_xml]
  reasoning: *think
  section: {open: "<zyphra_tool_call>\n", close: "\n</zyphra_tool_call>", per_call: true}
  call: *function-tag
  arguments:
    tagged: *qwen-tags
  misspellings: *attribute-style

seed-oss:
  reasoning: {open: "<seed:think>", close: "</seed:think>"}
  section: {open: "<seed:tool_call>\n", close: "\n</seed:tool_call>", per_call: true}
  call: *function-tag
  arguments:
    tagged: {open: "<parameter=", key_end: ">", close: "</parameter>\n"}
  misspellings: *attribute-style
  end: "<seed:eos>"

glm:
  aliases: [glm4, glm45, glm47, poolside_v1, laguna, ling3, spark25, flint, glm-4.7, glm-ocr]
  reasoning: *think
  call: {open: "<tool_call>", head: [$name], close: "</tool_call>"}
  arguments:
    tagged: {open: "<arg_key>", key_end: "</arg_key>", value_open: "<arg_value>", close: "</arg_value>", unclosed: call}
  end: ["<|user|>", "<|observation|>", "<|endoftext|>", "</assistant>", "〈|EOS|〉", "<|role_end|>"]

iquest-q1:
  reasoning: *think
  call: {open: "<iquest_tool_call>", head: [$name], close: "</iquest_tool_call>"}
  arguments:
    tagged: {open: "<arg_key>", key_end: "</arg_key>", value_open: "<arg_value>", close: "</arg_value>"}

xing4:
  aliases: [xing4_0]
  reasoning: *think
  call: {open: "<tool_call>", head: [$name], close: "</tool_call>"}
  envelope: {}
  arguments:
    tagged: {open: "<param_key>", key_end: "</param_key>", value_open: "<param_value>", close: "</param_value>"}

hunyuan4:
  aliases: [hy_v4]
  suffix: ":opensource"
  reasoning: &hunyuan-think {open: "<think:opensource>", close: "</think:opensource>"}
  section: {open: "<tool_calls:opensource>", close: "</tool_calls:opensource>"}
  call: {open: "<tool_call:opensource>", head: [$name], close: "</tool_call:opensource>"}
  arguments:
    tagged:
      open: "<arg_key:opensource>"
      key_end: "</arg_key:opensource>"
      value_open: "<arg_value:opensource>"
      close: "</arg_value:opensource>"

hunyuan3-preview:
  reasoning: *think
  section: {open: "<tool_calls>\n", close: "\n</tool_calls>"}
  call: {open: "<tool_call>", head: [$name, "<tool_sep>\n"], close: "</tool_call>", separator: "\n"}
  arguments:
    tagged: {open: "<arg_key>", key_end: "</arg_key>", value_open: "\n<arg_value>", close: "</arg_value>\n"}

# SGLang's `hunyuan` stands for Hy4 as well, so this one reads a call with no separator too.
hunyuan3:
  aliases: [hy_v3, hunyuan]
  suffix: ":opensource"
  reasoning: *hunyuan-think
  section: {open: "<tool_calls:opensource>\n", close: "\n</tool_calls:opensource>"}
  call:
    open: "<tool_call:opensource>"
    head: [$name, ["<tool_sep:opensource>\n"]]
    close: "</tool_call:opensource>"
    separator: "\n"
  arguments:
    tagged:
      open: "<arg_key:opensource>"
      key_end: "</arg_key:opensource>"
      value_open: "\n<arg_value:opensource>"
      close: "</arg_value:opensource>\n"
  end: "<｜hy_eos:opensource｜>"

k2-horizon:
  reasoning:
    open: ["<ifm|think>", "<ifm|think_fast>", "<ifm|think_faster>"]
    close: ["</ifm|think>", "</ifm|think_fast>", "</ifm|think_faster>"]
  section: {open: "<ifm|tool_calls>\n", close: "\n</ifm|tool_calls>"}
  call: {open: "<ifm|tool_call>", head: [$name, "\n"], close: "</ifm|tool_call>", separator: "\n"}
  arguments:
    tagged:
      open: "<ifm|arg_key>"
      key_end: "</ifm|arg_key>"
      annotation: {open: "<ifm|arg_type>", close: "</ifm|arg_type>"}
      value_open: "\n<ifm|arg_value>"
      close: "</ifm|arg_value>\n"
  end: "<|ifm|im_end|>"

deepseek-v32:
  aliases: [deepseekv32, deepseek-v3.2]
  reasoning: *think
  section: {open: "\n\n<｜DSML｜function_calls>\n", close: "\n</｜DSML｜function_calls>"}
  call: &dsml-call
    open: '<｜DSML｜invoke name="'
    head: [$name, '"', [">\n"]]
    close: ["</｜DSML｜invoke>", "/>"]
    separator: "\n"
  arguments: &dsml-arguments
    tagged: &dsml-tags
      open: '<｜DSML｜parameter name="'
      key_end: '" string="'
      type: {string: "true", other: "false", end: '">'}
      close: "</｜DSML｜parameter>\n"
  misspellings: [["<｜DSML｜function_calls>", "<｜DSML｜tool_calls>"]]
  end: *deepseek

deepseek-v4:
  aliases: [deepseekv4]
  reasoning: *think
  section: {open: "\n\n<｜DSML｜tool_calls>\n", close: "\n</｜DSML｜tool_calls>"}
  call: *dsml-call
  arguments: *dsml-arguments
  misspellings: [["<｜DSML｜tool_calls>", "<｜DSML｜function_calls>"]]
  end: *deepseek

deepseek-v41:
  aliases: [deepseekv41]
  reasoning: *think
  section: {open: "\n\n<｜DSML｜ calls>\n", close: "\n</｜DSML｜ calls>"}
  call: {<<: *dsml-call, open: '<｜DSML｜ invoke name="', close: ["</｜DSML｜ invoke>", "/>"]}
  arguments:
    tagged: {<<: *dsml-tags, open: '<｜DSML｜ parameter name="', close: "</｜DSML｜ parameter>\n"}
  misspellings: [["<｜DSML｜ calls>", "<｜DSML｜tool_calls>"], ["<｜DSML｜ calls>", "<｜DSML｜ tool_calls>"]]
  end: *deepseek

gigachat35:
  aliases: [gigachat4]
  reasoning: *think
  section: {open: "<｜GCML｜tool_calls>\n", close: "\n</｜GCML｜tool_calls>"}
  call: {open: '<｜GCML｜invoke name="', head: [$name, "\">\n"], close: "</｜GCML｜invoke>", separator: "\n"}
  arguments:
    tagged: {<<: *dsml-tags, open: '<｜GCML｜parameter name="', close: "</｜GCML｜parameter>\n"}
  end: ["<|message_sep|>", "</s>"]

kimi-k3:
  reasoning:
    open: "<|open|>think<|sep|>"
    close: ["<|close|>think<|sep|><|open|>response<|sep|>", "<|close|>think<|sep|>", "<|open|>response<|sep|>"]
  answer: {open: "<|open|>response<|sep|>", close: ["<|close|>response<|sep|>", "<|close|>message<|sep|>"]}
  section:
    open: ["<|close|>response<|sep|><|open|>tools<|sep|>", "<|open|>tools<|sep|>"]
    close: "<|close|>tools<|sep|>"
  call:
    open: '<|open|>call tool="'
    head: [$name, '"', [' index="', $number, '"'], "<|sep|>"]
    close: "<|close|>call<|sep|>"
  arguments:
    tagged:
      open: '<|open|>argument key="'
      key_end: '" type="'
      type: {string: string, end: '"<|sep|>'}
      close: "<|close|>argument<|sep|>"
      escaped_keys: true
  trim: false
  end: "<|end_of_msg|>"

minimax-m2:
  aliases: [minimax_m2_append_think, minimax-append-think]
  reasoning: *think
  section: {open: "<minimax:tool_call>\n", close: "\n</minimax:tool_call>"}
  call: &invoke-tag {open: '<invoke name="', head: [$name, "\">\n"], close: "</invoke>", separator: "\n"}
  arguments:
    tagged: &parameter-tags {open: '<parameter name="', key_end: '">', close: "</parameter>\n"}
  end: "[e~["

ernie55:
  reasoning: {open: "<ernie:think>", close: "</ernie:think>"}
  section: {open: "<ernie:tool_call>\n", close: "\n</ernie:tool_call>"}
  call: *invoke-tag
  arguments:
    tagged: *parameter-tags
  end: "<|ernie:im_end|>"

dots:
  reasoning: *think
  section: {open: "<dots_function_call>\n", close: "\n</dots_function_call>"}
  call: *invoke-tag
  arguments:
    tagged: {<<: *parameter-tags, padding: "\n"}

step3:
  reasoning: *think
  section: {open: "<｜tool_calls_begin｜>\n", close: "\n<｜tool_calls_end｜>"}
  call:
    open: "<｜tool_call_begin｜>"
    head: ["function<｜tool_sep｜>", '<steptml:invoke name="', $name, "\">\n"]
    close: ["</steptml:invoke><｜tool_call_end｜>", "</steptml:invoke>\n<｜tool_call_end｜>"]
    separator: "\n"
  arguments:
    tagged: {open: '<steptml:parameter name="', key_end: '">', close: "</steptml:parameter>\n"}

minimax-m3:
  reasoning: {open: "<mm:think>", close: "</mm:think>"}
  section: {open: "]<]minimax[>[<tool_call>\n", close: "\n]<]minimax[>[</tool_call>"}
  call: {open: ']<]minimax[>[<invoke name="', head: [$name, '">'], close: "]<]minimax[>[</invoke>", separator: "\n"}
  arguments:
    tagged: {open: "]<]minimax[>[<", key_end: ">", close: "]<]minimax[>[</$key>", item: item}
  end: "[e~["

minicpm5:
  reasoning: *think
  call: {open: '<function name="', head: [$name, '">'], close: "</function>", separator: "\n"}
  arguments:
    tagged: {open: '<param name="', key_end: '">', close: "</param>", verbatim: {open: "<![CDATA[", close: "]]>"}}
  end: *chatml

# ---- A name, then a literal in another notation

pythonic:
  aliases: [llama4_pythonic]
  section: {open: "<|python_start|>", close: "<|python_end|>", listed: true, atomic: true}
  call: {head: [$name]}
  arguments: &python
    literal: {open: "(", close: ")", assign: "=", quotes: ['"', "'", '"""', "'''"], escapes: python, bare_keys: true}
  unmarked: true
  trim: false
  end: ["<|eot|>", "<|eom|>", "<|end_of_text|>"]

lfm2:
  aliases: [lfm2-thinking]
  reasoning: *think
  section: {open: "<|tool_call_start|>", close: "<|tool_call_end|>", listed: true, atomic: true}
  call: {head: [$name]}
  arguments: *python
  end: *chatml
  hints: ["<|tool_list_start|>", "List of tools: ["]

olmo3:
  aliases: [olmo3-think]
  reasoning: *think
  section: {open: "<function_calls>", close: "</function_calls>"}
  call: {head: [$name], separator: "\n"}
  arguments: *python
  end: *chatml

gemma4:
  aliases: [gemma4-no-thinking]
  reasoning: {open: ["<|channel>thought\n", "<|channel>"], close: "<channel|>"}
  call: {open: "<|tool_call>", head: ["call:", $name], close: "<tool_call|>"}
  arguments:
    literal: {quotes: '<|"|>', escapes: none, bare_keys: true}
  trim: false
  end: ["<turn|>", "<|tool_response>", "<eos>"]

functiongemma:
  call: {open: "<start_function_call>", head: ["call:", $name], close: "<end_function_call>"}
  arguments:
    literal: {quotes: "<escape>", escapes: none, bare_keys: true}
  trim: false
  end: ["<end_of_turn>", "<start_function_response>", "<eos>"]

# ---- Messages, each routed by its header

harmony:
  aliases: [openai, openai_gptoss, gpt-oss]
  channels:
    start: "<|start|>assistant"
    body: "<|message|>"
    close: "<|end|>"
    reasoning: analysis
    answer: to=assistant
    tool: to=functions.
    foreign: to=
    answer_header: "<|channel|>final<|message|>"
    preamble_header: "<|channel|>commentary<|message|>"
    call_header: "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>"
  trim: false
  end: ["<|return|>", "<|call|>"]

muse:
  aliases: [muse_glimmer, musespark, glimmer]
  channels:
    start: "<|start|>assistant"
    body: "<|message|>"
    close: "<|eom|>"
    reasoning: to=self
    answer: [to=user, to=commentary]
    tool: to=
    answer_header: " to=user<|message|>"
    call_header: " to=$name<|message|>"
  section: {open: "<atem:function_calls>\n", close: "\n</atem:function_calls>"}
  call: {open: '<atem:invoke name="', head: [$name, "\">\n"], close: "</atem:invoke>", wildcard: true}
  arguments:
    tagged: {open: '<atem:parameter name="', key_end: '">', close: "</atem:parameter>\n"}
  trim: false
  end: "<|eot|>"

inkling:
  aliases: [inkling2]
  channels:
    start: "<|message_model|>"
    body:
      - "<|content_thinking|>"
      - "<|content_text|>"
      - "<|content_invoke_tool_json|>"
      - "<|content_invoke_tool_text|>"
      - "<|content_tool_error|>"
    close: "<|end_message|>"
    reasoning: "<|content_thinking|>"
    calls: "<|content_invoke_tool_json|>"
    answer_header: "<|content_text|>"
    call_header: "$name<|content_invoke_tool_json|>"
  envelope: {arguments: args}
  trim: false
  end: "<|content_model_end_sampling|>"

solar:
  channels:
    start: "<|begin|>assistant"
    body: ["<|think|>", "<|content|>", "<|tool_calls|>"]
    close: "<|end|>"
    reasoning: "<|think|>"
    calls: "<|tool_calls|>"
    answer_header: "<|content|>"
    call_header: "<|tool_calls|>"
  call:
    open: "<|tool_call:begin|>"
    head: [$id, "<|tool_call:name|>", $name, "<|tool_call:args|>"]
    close: "<|tool_call:end|>"
  trim: false
  end: ["<|calls|>", "<|flush|>"]
