def pytest_make_parametrize_id(val, argname):
    """Bytes make unreadable names, and some differ from one process to the next."""
    return argname if isinstance(val, bytes) else None
