# One large model on four of six 24 GB cards, twice: as a llama-swap entry that was found by trial, and as a wish.
#
#   rigfit check examples/quad.yaml --engine-version vllm=0.20.2

hardware: 6x RTX 3090 + 256GiB RAM   # leave this line out on the machine itself

macros:
  checkpoint: /models/cyankiwi/Qwen3.5-122B-A10B-AWQ-4bit

models:
  # rigfit runs a written command exactly as it is, and tells you what it will need.
  qwen-written:
    env:
      - CUDA_DEVICE_ORDER=PCI_BUS_ID
      - CUDA_VISIBLE_DEVICES=5,4,3,2,1,0
      - VIRTUAL_ENV=/opt/llm/env_qwen_35
      - VLLM_SKIP_P2P_CHECK=1
      - VLLM_ENABLE_PCIE_ALLREDUCE=1
    cmd: |
      uv run -m vllm.entrypoints.openai.api_server
        --model ${checkpoint} --served-model-name ${MODEL_ID} --port ${PORT}
        --tensor-parallel-size 4 --gpu-memory-utilization 0.955
        --max-model-len auto --max-num-seqs 2 --max-num-batched-tokens 4096
        --enable-prefix-caching --attention-backend flashinfer
        --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder

  # Here rigfit works out the parallelism, the memory share, the sequences and the parsers.
  qwen-declared:
    model: ${checkpoint}
    context: max
    concurrency: 2
    devices: [gpu2, gpu3, gpu4, gpu5]
