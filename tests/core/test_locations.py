import os
from pathlib import Path

import pytest

from eventcap import EventcapError
from eventcap.core.locations import Location


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://me:hunter2@host/x?sig=a%2Fb.", "https://host/x"),
        ("https://me:hun/t?er2@host/x", "https://host/x"),
        ("https://me:hun ter@2@host/my x?a b", "https://host/my%20x"),
        ("https://token@host:8080/a@b?to=me@x", "https://host:8080/a@b"),
        ("http://127.0.0.1:8080/a@b", "http://127.0.0.1:8080/a@b"),
        ("https://me.too:12/34pw@host/x", "https://host/x"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("my folder/me:a@b?c", "my folder/me:a@b?c"),
    ],
)
def test_a_location_keeps_its_secrets_for_sending_alone(given, shown):
    location = Location(Location(given))
    assert (os.fspath(location), f"{location}", repr(location)) == (given, shown, f"Location({shown!r})")


@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_is_never_taken_for_a_path(kind):
    with pytest.raises(EventcapError, match=r"^--out takes paths .* https://?host/x\.$"):
        Location(kind("https://me:hunter2@host/x?sig=1")).local("--out")


def test_a_password_that_looks_like_a_port_is_sent_nowhere():
    with pytest.raises(EventcapError, match=r"^https://host/x has a malformed host"):
        _ = Location("https://me:12/34pw@host/x").url
