"""Generate text without a server: `python examples/offline.py MODEL [vLLM engine flags]`.

`vllm-ascend-sfa tiny-model --random DIR` writes a MODEL that runs anywhere. Its answers are noise.
"""

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

QUESTIONS = ("What is sparse attention?", "Name three rivers.")


def main() -> None:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
    parser.add_argument("checkpoint", metavar="MODEL")
    parser.set_defaults(max_model_len=1024, max_num_seqs=4, max_num_batched_tokens=512)
    options = vars(parser.parse_args())
    options["model"] = options.pop("checkpoint")

    # vLLM finds the plugin by itself, so nothing here names it.
    llm = LLM(**options)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    replies = llm.chat(chats, SamplingParams(temperature=0, max_tokens=32))
    for question, reply in zip(QUESTIONS, replies, strict=True):
        answer = reply.outputs[0]
        print(f"{question} ({len(answer.token_ids)} tokens) {answer.text!r}")


# On an NPU, workers may be spawned, and then import this file again.
if __name__ == "__main__":
    main()
