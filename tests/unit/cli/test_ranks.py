import errno

from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lit_ppo.cli.ranks import report_failure


def test_another_librarys_message_is_cut_short(capsys):
    full_disk = OSError(errno.ENOSPC, "No space left", "x" * 100_000)
    full_disk.add_note("y" * 100_000)
    for error in (MisconfigurationException("x" * 100_000), full_disk):
        assert len(report_failure(error)) < 2000
    assert not capsys.readouterr().err
