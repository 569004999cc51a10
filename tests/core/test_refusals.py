import pytest

from eventcap.core.errors import EventcapError, hide_secrets
from eventcap.core.refusals import accepting, refuse


def test_a_case_is_refused_except_in_a_block_that_accepts_it(capsys):
    with accepting("val-overlap"), accepting(["merged-splits"]):
        refuse("val-overlap", "A fault.", "A remedy.")
        with pytest.raises(EventcapError, match="--accept missing-speech"):
            refuse("missing-speech", "Another.", "A remedy.")
    assert "warning: A fault." in capsys.readouterr().err
    with pytest.raises(EventcapError, match=r"A fault\. A remedy\. .*--accept val-overlap"):
        refuse("val-overlap", "A fault.", "A remedy.")


def test_a_misspelt_case_is_an_error():
    with pytest.raises(EventcapError, match="no case 'overlap'"), accepting(["overlap"]):
        pass


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Cannot read https://me:pw@host/x?sig=a%2Fb.", "Cannot read https://host/x."),
        ("https:/me:p/w@host/x is no file", "https:/host/x is no file"),
        ("models:/name@champion", "models:/name@champion"),
    ],
)
def test_a_message_shows_a_url_without_its_secrets(message, shown):
    assert hide_secrets(message) == str(EventcapError(message)) == shown
