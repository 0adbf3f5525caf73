"""Launch lines as the engines' public recipes have them, each with the folder of `../shared/models` for its model."""

VLLM = [
    (
        "deepseek-ai--DeepSeek-V3",
        "vllm serve MODEL --trust-remote-code --tensor-parallel-size 8 --enable-expert-parallel",
    ),
    (
        "deepseek-ai--DeepSeek-V3",
        "vllm serve MODEL --trust-remote-code --data-parallel-size 8 --enable-expert-parallel",
    ),
    (
        "deepseek-ai--DeepSeek-V3.2",
        "vllm serve MODEL --tensor-parallel-size 8 --tokenizer-mode deepseek_v32 --tool-call-parser deepseek_v32 "
        "--enable-auto-tool-choice --reasoning-parser deepseek_v3",
    ),
    (
        "zai-org--GLM-5",
        "vllm serve MODEL --tensor-parallel-size 8 --speculative-config.method mtp "
        "--speculative-config.num_speculative_tokens 3 --tool-call-parser glm47 --reasoning-parser glm45 "
        "--enable-auto-tool-choice --chat-template-content-format=string --served-model-name glm-5.1-fp8",
    ),
    (
        "MiniMaxAI--MiniMax-M2.5",
        "vllm serve MODEL --tensor-parallel-size 4 --tool-call-parser minimax_m2 --reasoning-parser minimax_m2 "
        """--compilation-config '{"mode":3}' --enable-auto-tool-choice --trust-remote-code""",
    ),
    ("openai--gpt-oss-120b", "vllm serve MODEL --tensor-parallel-size 4"),
    (
        "Qwen--Qwen3-Next-80B-A3B-Thinking",
        "VLLM_USE_DEEP_GEMM=0 vllm serve MODEL --tokenizer-mode auto --gpu-memory-utilization 0.8 --speculative-config "
        """'{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}' --tensor-parallel-size 4 """
        "--no-enable-chunked-prefill",
    ),
    (
        "Qwen--Qwen3.5-35B-A3B",
        "vllm serve MODEL -dp 8 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 "
        "--enable-prefix-caching",
    ),
    (
        "moonshotai--Kimi-K2.5",
        "vllm serve MODEL -tp 8 --mm-encoder-tp-mode data --compilation_config.pass_config.fuse_allreduce_rms true "
        "--tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --enable-auto-tool-choice --trust-remote-code",
    ),
]
# SGLang 1.0 spells the third's `--dp 8 --enable-dp-attention` as `--attn-dp-size 8`.
SGLANG = [
    ("deepseek-ai--DeepSeek-V3", "python3 -m sglang.launch_server --model-path MODEL --tp 8 --trust-remote-code"),
    ("deepseek-ai--DeepSeek-V3.2", "python -m sglang.launch_server --model MODEL --tp 8 --ep 8"),
    ("deepseek-ai--DeepSeek-V3.2", "python -m sglang.launch_server --model MODEL --tp 8 --attn-dp-size 8"),
    (
        "deepseek-ai--DeepSeek-V3",
        "python3 -m sglang.launch_server --model MODEL --speculative-algo EAGLE --speculative-num-steps 2 "
        "--speculative-eagle-topk 4 --speculative-num-draft-tokens 4 --trust-remote --tp 8",
    ),
]
