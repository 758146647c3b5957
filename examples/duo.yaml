# Two unlike machines in one file. Either one answers for every model.
#
#   RIGFIT_KEY=... FLEET_KEY=... rigfit check examples/duo.yaml

apiKeys: ["${env.RIGFIT_KEY}"]   # what clients send
fleetKey: ${env.FLEET_KEY}       # what the hosts show each other

hosts:
  tower:   # a 24 GB card beside plenty of RAM
    url: http://tower.example:7770
    ssh: me@tower.example
    hardware:
      os: Ubuntu 24.04
      ram: {total: 62GiB}
      gpus: [{name: RTX 3090}]
    engines:
      dflash: {kind: llama.cpp, source: ~/src/llama.cpp}   # built there, from this folder

  halo:    # Strix Halo, with 96 of its 128 GB set aside for the GPU in the BIOS
    url: http://halo.example:7770
    ssh: me@halo.example
    hardware:
      os: Ubuntu 26.04
      ram: {total: 30GiB}
      gpus: [{name: Radeon 8060S, memory: 96GiB, shared: false}]
    engines:
      vllm: {command: /opt/vllm-rocm/bin/vllm}             # a fork that is already installed

models:
  # The everyday models. `keep: prefer` brings each back once there is room again.
  qwen3.6-35b:
    hosts: [tower]
    aliases: [default-small]
    model: /models/Qwen3.6-35B-A3B-Q6_K_P.gguf
    engine: dflash
    offload: experts   # as many as fit stay on the GPU
    speculative: {method: dflash, draft: /models/Qwen3.6-35B-A3B-DFlash.gguf}
    keep: prefer

  ling-3.0-flash:
    hosts: [halo]
    aliases: [default-large]
    model: inclusionAI/Ling-3.0-flash-int4
    speculative: {method: mtp}
    keep: prefer

  # Both of these run, and `rigfit check` says why both are slow.
  qwen3.6-35b-fp8:
    hosts: [tower]
    model: Qwen/Qwen3.6-35B-A3B-FP8
    offload: {weights: auto, cache: 16GiB}

  qwen3.6-27b-fp8:
    hosts: [halo]
    model: Qwen/Qwen3.6-27B-FP8
