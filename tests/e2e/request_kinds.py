"""Every kind of request, each with the check of its answer. CPU and NPU servers both get them.

The model is random, so a grammar or a bias makes it say whatever a check has to parse.
"""

import json
import math
import re
from collections import Counter

import jsonschema

from tests.servers import greedy
from vllm_ascend_sfa.tools.comparison.recording import Recording, make_prompts
from vllm_ascend_sfa.tools.tiny_model.tokenizer import EOS_TOKEN_ID, build_tokenizer

TOKENIZER = build_tokenizer()
# Both are past the top-k, and past one block on each of two DCP ranks.
# vLLM applies a grammar only once the reasoning has ended.
PROMPT = [TOKENIZER.token_to_id("</think>"), *make_prompts([270])[0]]
QUESTION = "What is the weather? " + "1 2 3 4 5 6 7 8 9 0 " * 13
MESSAGES = [{"role": "user", "content": QUESTION}]
LOGPROBS = {"logprobs": 5, "return_tokens_as_token_ids": True}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "sky", "description": "", "parameters": SCHEMA, "strict": True}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}], "parallel_tool_calls": False}

KINDS = {}


def kind(check):
    """`check(server)` may return recordings, which are then compared with transformers."""
    KINDS[check.__name__] = check
    return check


def token(text):
    (only,) = TOKENIZER.encode(text).ids
    return only


def soonest_end(*closers):
    """A bias that closes whatever a grammar has opened, and spends nothing on white space."""
    bias = {token(space): -100 for space in " \n\t\r"} | {token(each): 50 for each in closers}
    return {"logit_bias": bias | {EOS_TOKEN_ID: 100}}


def by_id(row):
    return {int(name.removeprefix("token_id:")): logprob for name, logprob in row.items()}


def recording(choice, greedy=False):
    rows = enumerate(map(by_id, choice["logprobs"]["top_logprobs"]), start=len(PROMPT) - 1)
    return Recording(PROMPT + choice["token_ids"], len(PROMPT), dict(rows), greedy)


def complete(server, count=8, **options):
    return server.complete(PROMPT, count, **LOGPROBS | options)["choices"]


def chat_body(**options):
    return {"messages": MESSAGES, "max_tokens": 100, "temperature": 0} | options


def chat(server, **options):
    reply = server.post("/v1/chat/completions", chat_body(**options))
    assert reply["usage"]["prompt_tokens"] > 256
    return reply["choices"][0]


def constrained(server, **options):
    choice = chat(server, **options)
    assert choice["finish_reason"] == "stop", choice
    return choice["message"]["content"]


def assert_is_the_call(name, arguments):
    assert name == "sky"
    jsonschema.validate(json.loads(arguments), SCHEMA)


@kind
def forced_tool_call(server):
    choice = chat(server, tool_choice="required", **TOOLS, **soonest_end("<"))
    (call,) = choice["message"]["tool_calls"]
    assert_is_the_call(**call["function"])


@kind
def named_tool_call_streamed(server):
    named = {"type": "function", "function": {"name": "sky"}}
    body = chat_body(tool_choice=named, **TOOLS, **soonest_end("<"))
    deltas = [event["choices"][0]["delta"] for event in server.events("/v1/chat/completions", body)]
    parts = [call["function"] for delta in deltas for call in delta.get("tool_calls") or ()]
    assert_is_the_call(*("".join(p.get(key) or "" for p in parts) for key in ("name", "arguments")))


@kind
def automatic_tool_call(server):
    """A random model would never begin a call in free text, so its only other answer is "no"."""
    script = {"structured_outputs": {"choice": ["no"]}}
    choice = chat(server, tool_choice="auto", **script, **TOOLS, **soonest_end("<"))
    (call,) = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "tool_calls"
    assert_is_the_call(**call["function"])


@kind
def anthropic_tool_call(server):
    """This route takes no bias, and only chance gets the model out of optional white space."""
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"name": "sky", "description": "", "input_schema": nothing, "strict": True}]
    choice = {"type": "tool", "name": "sky", "disable_parallel_tool_use": True}
    body = chat_body(model="tiny", tools=tools, tool_choice=choice, temperature=2, max_tokens=300)
    reply = server.post("/v1/messages", body)
    (call,) = [block for block in reply["content"] if block["type"] == "tool_use"]
    assert (call["name"], call["input"]) == ("sky", {}), reply
    assert reply["stop_reason"] != "max_tokens", reply


@kind
def anthropic_message_streamed(server):
    events = list(server.events("/v1/messages", chat_body(model="tiny", max_tokens=6)))
    assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
    (end,) = [event for event in events if event["type"] == "message_delta"]
    assert (end["delta"]["stop_reason"], end["usage"]["output_tokens"]) == ("max_tokens", 6)


@kind
def response_with_a_schema(server):
    text = {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}}
    body = {"input": QUESTION, "max_output_tokens": 60, "temperature": 0, "text": text}
    reply = server.post("/v1/responses", body | soonest_end())
    assert reply["status"] == "completed"
    jsonschema.validate(json.loads(reply["output"][0]["content"][0]["text"]), SCHEMA)


@kind
def response_streamed(server):
    body = {"input": QUESTION, "max_output_tokens": 6, "logit_bias": {token("7"): 100}}
    events = list(server.events("/v1/responses", body))
    deltas = [event["delta"] for event in events if event["type"] == "response.output_text.delta"]
    assert "".join(deltas) == "777777"


@kind
def json_schema(server):
    asked = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    text = constrained(server, response_format=asked, temperature=1, seed=1, **soonest_end())
    jsonschema.validate(json.loads(text), SCHEMA)


@kind
def json_object(server):
    text = constrained(server, response_format={"type": "json_object"}, **soonest_end("{", "}"))
    assert json.loads(text) == {}


@kind
def regex_with_several_answers(server):
    pattern = r"[a-z]{4}-[0-9]{3}"
    options = {"structured_outputs": {"regex": pattern}, "ignore_eos": False}
    choices = complete(server, 20, n=3, temperature=1, seed=2, **options)
    assert all(re.fullmatch(pattern, choice["text"]) for choice in choices), choices
    assert len({choice["text"] for choice in choices}) == 3


@kind
def regex_masks_every_verified_position(server):
    """vLLM takes the logprobs after the mask, so the ten digits hold all of the probability."""
    options = {"structured_outputs": {"regex": "[0-9]{30}"}, "logprobs": 10}
    (choice,) = complete(server, 12, **options)
    for chosen, row in zip(choice["token_ids"], recording(choice).logprobs.values(), strict=True):
        assert row.keys() == set(map(token, "0123456789"))
        assert math.isclose(sum(map(math.exp, row.values())), 1, abs_tol=1e-3)
        assert row[chosen] == max(row.values())


@kind
def choice(server):
    assert constrained(server, structured_outputs={"choice": ["yes", "no"]}) in ("yes", "no")


@kind
def ebnf_grammar(server):
    grammar = 'root ::= "(" digit "+" digit ")"\ndigit ::= [0-9]'
    assert re.fullmatch(r"\(\d\+\d\)", constrained(server, structured_outputs={"grammar": grammar}))


@kind
def structural_tag(server):
    content = {"type": "json_schema", "json_schema": SCHEMA}
    tag = {"type": "tag", "begin": "<a>", "content": content, "end": "</a>"}
    asked = {"type": "structural_tag", "format": tag}
    text = constrained(server, response_format=asked, **soonest_end())
    jsonschema.validate(json.loads(re.fullmatch("<a>(.*)</a>", text)[1]), SCHEMA)


@kind
def reasoning_with_a_budget_and_then_a_grammar(server):
    message = chat(
        server,
        # GLM's own template opens the reasoning, and the tiny model's does not.
        messages=[{"role": "user", "content": f"{QUESTION}<think>"}],
        add_generation_prompt=False,
        chat_template_kwargs={"enable_thinking": True},
        thinking_token_budget=6,
        logit_bias={token("7"): 100},
        structured_outputs={"choice": ["yes", "no"]},
    )["message"]
    assert message["reasoning"] == "777777"
    assert message["content"] in ("yes", "no")


@kind
def prompt_logprobs(server):
    (choice,) = complete(server, 12, prompt_logprobs=2)
    answer = recording(choice, greedy=True)
    assert len(choice["prompt_logprobs"]) == len(PROMPT)
    for position, row in enumerate(choice["prompt_logprobs"][1:]):
        answer.logprobs[position] = {int(each): entry["logprob"] for each, entry in row.items()}
    return [answer]


@kind
def several_sampled_answers(server):
    choices = complete(server, n=3, temperature=1.5, seed=3, top_k=5, top_p=0.95, min_p=0.01)
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    answers = list(map(recording, choices))
    for answer in answers:
        for chosen, row in zip(answer.answer, answer.logprobs.values(), strict=True):
            assert row[chosen] >= sorted(row.values())[-5]
    return answers


@kind
def penalties(server):
    """Among three tokens, so that they must repeat."""
    allowed = [token(each) for each in "abc"]
    options = {"allowed_token_ids": allowed, "logprob_token_ids": allowed}
    (choice,) = complete(server, 12, frequency_penalty=1.5, presence_penalty=0.5, **options)
    answer, seen = recording(choice), Counter()
    for chosen, row in zip(answer.answer, answer.logprobs.values(), strict=True):
        scores = {each: row[each] - 1.5 * seen[each] - 0.5 * (each in seen) for each in allowed}
        assert scores[chosen] >= max(scores.values()) - 1e-3
        seen[chosen] += 1
    return [answer]


@kind
def repetition_penalty(server):
    """The biases make both logits positive, and the penalty then takes most of a used one's."""
    fresh = sorted(set(range(100, 200)) - set(PROMPT))[:4]
    bias = dict.fromkeys([*fresh, PROMPT[0]], 60)
    (choice,) = complete(server, 4, repetition_penalty=10, logit_bias=bias)
    assert sorted(choice["token_ids"]) == fresh


@kind
def bad_words_and_stops(server):
    bias = {token("7"): 100, token("8"): 60}
    (choice,) = complete(server, logit_bias=bias, bad_words=["777"])
    assert choice["text"] == "77877877"
    (choice,) = complete(server, logit_bias=bias, stop_token_ids=[token("7")], min_tokens=3)
    assert choice["token_ids"] == list(map(token, "8887"))
    (choice,) = complete(server, logit_bias=bias, bad_words=["777"], stop=["87"])
    assert (choice["text"], choice["stop_reason"]) == ("77", "87")


@kind
def beam_search(server):
    choices = complete(server, 4, use_beam_search=True, n=2)
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 2
    return list(map(recording, choices))


@kind
def streamed_completion(server):
    events = server.events("/v1/completions", greedy(PROMPT, 10, **LOGPROBS))
    parts = [event["choices"][0] for event in events]
    tokens = [each for part in parts for each in part["token_ids"]]
    rows = [row for part in parts for row in part["logprobs"]["top_logprobs"]]
    assert len(tokens) == len(rows) == 10
    return [recording({"token_ids": tokens, "logprobs": {"top_logprobs": rows}}, greedy=True)]


@kind
def stream_with_a_grammar_that_is_dropped(server):
    tokens = server.stream(PROMPT, 200, structured_outputs={"regex": "[0-9]{200}"})
    assert TOKENIZER.decode([next(tokens) for _ in range(3)]).isdigit()
    tokens.close()


@kind
def scoring_of_labels(server):
    labels = [token("y"), token("n")]
    body = {"query": PROMPT[:-1], "items": [PROMPT[-1:]], "label_token_ids": labels}
    reply = server.post("/generative_scoring", body | {"apply_softmax": False})
    row = {labels[0]: math.log(reply["data"][0]["score"])}
    return [Recording([*PROMPT, labels[0]], len(PROMPT), {len(PROMPT) - 1: row}, greedy=False)]


@kind
def health_that_generates(server):
    assert server.request("/health_generate")[0] == 200


INVALID = {
    "broken regex": {"structured_outputs": {"regex": "("}},
    "broken grammar": {"structured_outputs": {"grammar": "root ::= missing"}},
    "broken schema": {"structured_outputs": {"json": {"type": "nothing"}}},
    "no choice": {"structured_outputs": {"choice": []}},
    "two grammars": {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    "broken tag": {"response_format": {"type": "structural_tag", "format": {"type": "nothing"}}},
    "unknown tool": TOOLS | {"tool_choice": {"type": "function", "function": {"name": "sea"}}},
    "no tools": {"tool_choice": "required"},
    "no answers": {"n": 0},
    "negative budget": {"thinking_token_budget": -5},
    "penalty of zero": {"repetition_penalty": 0},
    "too many prompt logprobs": {"prompt_logprobs": 10**6},
    "logprob of no token": {"logprobs": True, "logprob_token_ids": [10**6]},
    "no allowed token": {"allowed_token_ids": []},
    "too long": {"messages": MESSAGES * 10},
}


@kind
def invalid_requests(server):
    bodies = {name: ("/v1/chat/completions", chat_body(**each)) for name, each in INVALID.items()}
    bodies["no input"] = "/v1/responses", {"input": 7}
    bodies["no length"] = "/v1/messages", {"model": "tiny", "messages": MESSAGES}
    replies = {name: server.request(*request) for name, request in bodies.items()}
    assert {name: reply for name, reply in replies.items() if reply[0] // 100 != 4} == {}


@kind
def grammar_that_the_allowed_tokens_contradict(server):
    """No token is left, and vLLM's scheduler fails the request when the grammar refuses one."""
    options = {"structured_outputs": {"regex": "[0-9]{5}"}, "allowed_token_ids": [token("a")]}
    assert server.request("/v1/completions", greedy(PROMPT, 5, **options))[0] == 500
    assert "grammar rejected tokens" in server.log
