"""Copy a bundle with a changed manifest."""

from msgspec.structs import replace

from bcsdk.bundle.archive import Bundle
from bcsdk.bundle.writer import write_bundle
from bcsdk.runtime.early_exit.eligibility import compute_model_hash


def rewrite_bundle(source_path, output_path, edit_manifest):
    """Write the bundle with the manifest that `edit_manifest` returns, and return its path."""
    with Bundle(source_path) as bundle:
        files = {name: bundle.read_file(name) for name in bundle.manifest.files}
    with open(output_path, "wb") as file:
        write_bundle(file, edit_manifest(bundle.manifest), files)
    return output_path


def rewrite_fast_profile(
    source_path, output_path, edit_exit=lambda early_exit: early_exit, **changes
):
    """Change the fast profile and its exits, and update its model hash so that it still loads."""

    def edit_manifest(manifest):
        fast = replace(manifest.fast, exits=tuple(map(edit_exit, manifest.fast.exits)), **changes)
        model_hash = compute_model_hash(replace(manifest, fast=fast))
        return replace(manifest, fast=replace(fast, model_hash=model_hash))

    return rewrite_bundle(source_path, output_path, edit_manifest)
