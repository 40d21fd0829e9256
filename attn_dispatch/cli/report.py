"""The `attn-dispatch report` command."""

from typing import Any

from packaging.version import Version

from attn_dispatch import __version__
from attn_dispatch.backends import registry
from attn_dispatch.cli import common
from attn_dispatch.selection import matrix
from attn_dispatch.selection.platform import Platform, verified_versions
from attn_dispatch.selection.settings import Settings, current_settings
from attn_dispatch.selection.tables import backends_on, limit_rows, matrix_rows


def report(gpu: common.Gpu = None, as_json: common.Json = False) -> None:
    """Show the device, each backend's state, the versions that have run, and the matrix."""
    with common.usage_errors():
        platform, settings = common.platform_for(gpu), current_settings()
    states = {name: _state(name, platform, settings) for name in registry.names()}
    verified = _verified(platform)
    if as_json:
        supports = backends_on(platform).items()
        common.print_json(
            {
                "version": __version__,
                "platform": common.platform_record(platform),
                "backends": states,
                "verified": verified,
                "matrix": {name: support.model_dump() for name, support in supports},
            }
        )
        return

    backends = common.new_table("Backends", "backend", "usable", "versions", "notes")
    for name, state in states.items():
        versions = "\n".join(" ".join(pair) for pair in state["versions"].items())
        notes = [*state["problems"]] or [state["summary"]]
        # No installation helps a backend that cannot run on this kind of device.
        if state["import_error"] and name in backends_on(platform):
            notes += [state["import_error"], f"To install: {state['install']}"]
        backends.add_row(name, "yes" if state["usable"] else "no", versions, "\n".join(notes))
    libraries = common.new_table(
        f"Versions that the tests have run with on a GPU (only the {verified['gpu']})",
        *("library", "here", "has run", "note"),
    )
    for name, entry in verified["libraries"].items():
        note = "this version has not run on a GPU" if entry["is_verified"] is False else ""
        libraries.add_row(name, entry["installed"] or "-", ", ".join(entry["versions"]), note)
    header, *rows = matrix_rows(platform)
    capabilities = common.new_table(f"Capabilities on {platform.device}", *header)
    limits = common.new_table("Limits on combinations", "backend", "name", "reason")
    for table, content in ((capabilities, rows), (limits, limit_rows(platform))):
        for row in content:
            table.add_row(*row)
    common.console().print(
        f"attn-dispatch {__version__} on {platform}\n", backends, libraries, capabilities, limits
    )


def _verified(platform: Platform) -> dict[str, Any]:
    gpu, libraries = verified_versions()
    entries = {}
    for name, versions in libraries.items():
        installed = platform.version(name)
        is_verified = installed and Version(installed).public in versions
        entries[name] = {"installed": installed, "versions": versions, "is_verified": is_verified}
    return {"gpu": gpu, "libraries": entries}


def _state(name: str, platform: Platform, settings: Settings) -> dict[str, Any]:
    entry = matrix.capabilities(name)
    import_error = registry.import_error(name) if platform.local_device else None
    problems = [str(reason) for reason in matrix.platform_objections(name, platform)]
    if name in settings.disabled:
        problems.append(f"disabled by {settings.disabled[name]}")
    needed = [library for support in entry.devices.values() for library in support.libraries]
    return {
        "usable": not problems and import_error is None,
        "summary": entry.summary,
        "versions": {library: found for library in needed if (found := platform.version(library))},
        "problems": problems,
        "import_error": import_error,
        "install": entry.install,
    }
