from tests.gateway.conftest import fronting, pytest_asyncio_loop_factories, scripted, stack, start

__all__ = ["fronting", "pytest_asyncio_loop_factories", "scripted", "stack", "start"]
