"""Runs a whole SGLang engine on a GPU: python serve_checkpoint.py FOLDER. Writes FOLDER/served.json."""

import json
import sys
from pathlib import Path

import sglang

LIMITS = {"context_length": 128, "max_running_requests": 4, "max_total_tokens": 1024, "cuda_graph_bs_prefill": [16, 64]}


def main(folder):
    engine = sglang.Engine(model_path=str(folder), skip_tokenizer_init=True, grammar_backend="none", **LIMITS)
    replies = engine.generate(
        input_ids=json.loads((folder / "prompts.json").read_text()),
        sampling_params={"temperature": 0, "max_new_tokens": 4, "ignore_eos": True},
        return_logprob=True,
        top_logprobs_num=5,
    )
    answers = []
    for reply in replies:
        steps = [[(token, logprob) for logprob, token, _ in step] for step in reply["meta_info"]["output_top_logprobs"]]
        answers.append({"tokens": reply["output_ids"], "logprobs": steps})
    (folder / "served.json").write_text(json.dumps(answers))
    engine.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
