import runpy
from pathlib import Path


def test_the_example_drives_all_three_controllers(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples" / "runtime_controllers.py"), run_name="__main__"
    )
    endings = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()]
    assert endings == ["fp16", "q8", "q4", "q4", "fp16", "10", "2", "75 tokens/s"]
