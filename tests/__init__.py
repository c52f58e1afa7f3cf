"""Importing this package keeps Google's client offline, in this process and in every subprocess."""

import atexit
import os
import shutil
import tempfile

_empty_directory = tempfile.mkdtemp(prefix="fleet-no-google-")
atexit.register(shutil.rmtree, _empty_directory, ignore_errors=True)
os.environ |= {
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CONFIG": _empty_directory,
    "GOOGLE_APPLICATION_CREDENTIALS": f"{_empty_directory}/none.json",
}
