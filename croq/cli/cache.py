"""`croq cache`."""

import typer

app = typer.Typer(help="Show or empty the cache of model outputs.", no_args_is_help=True)


@app.command()
def size() -> None:
    """Show where the cache is and how much it holds."""
    from croq.cache import Cache

    cache = Cache()
    print(f"{cache.entries()} entries, {cache.size() / 1e6:.1f} MB, in {cache.folder}")


@app.command()
def clear() -> None:
    """Empty the cache. Saved fits and downloaded models stay."""
    from croq.cache import Cache

    cache = Cache()
    freed = cache.size()
    cache.clear()
    print(f"Freed {freed / 1e6:.1f} MB in {cache.folder}")
