"""The salted hashes that list a model's training patients.

`card.training["patients"]` holds the `salt`, and the hashes of the `trained` patients and of the
`reserved` (test set) patients. On disk they are in the patient file: see `bundling.patient_file`.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from bcsdk.types import Array

MAX_HASH_COUNT = 200_000  # an in-memory bundle lists them in its manifest, which has a size limit


def hash_patient_id(patient_id: str, salt: str) -> str:
    """Hash a case-folded patient id, or the hexadecimal content of a case that has no id."""
    return hashlib.sha256(f"{salt}{patient_id}".encode()).hexdigest()[:12]


def hash_table_patients(rows: Array, patients: Sequence[str], digest: str) -> dict[str, Any]:
    """Create `card.training["patients"]` for a model that was trained on all of `rows`.

    Return {} for more than MAX_HASH_COUNT rows, because a partial list would be read as complete.
    """
    if len(rows) > MAX_HASH_COUNT:
        return {}
    identifiers = {row.tobytes().hex() for row in rows} | set(map(str.casefold, patients)) - {""}
    salt = digest[:16]
    hashes = sorted(hash_patient_id(identifier, salt) for identifier in identifiers)
    return {"salt": salt, "trained": hashes, "reserved": []}
