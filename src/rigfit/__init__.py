"""rigfit plans, launches and serves llama.cpp and vLLM models. `docs/architecture.md` maps the packages."""

__version__ = "0.1.0"
