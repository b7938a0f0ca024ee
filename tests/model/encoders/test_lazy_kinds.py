import subprocess
import sys

SCRIPT = """
import sys
import pytest
from sonant.model.model import EncoderSettings
from sonant.utils.errors import SonantError

with pytest.raises(SonantError, match="Did you mean 'gated'"):
    EncoderSettings.parse("gatd")
with pytest.raises(SonantError, match="is built in"):
    class Mine(EncoderSettings):
        kind: str = "tds"
assert "sonant.compat" not in sys.modules
assert type(EncoderSettings.parse("tds")).__name__ == "TdsSettings"
"""


def test_wav2letters_kinds_are_known_before_they_are_imported():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
