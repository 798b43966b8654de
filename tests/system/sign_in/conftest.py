from system.console.conftest import page

__all__ = ["page"]
