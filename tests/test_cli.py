import subprocess
import sys


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_the_demo_shows_one_reported_and_one_withheld_number():
    done = python("-m", "jaxrobust", "demo")
    sound, masked = done.stdout.split("2. The same network")
    assert "REPORTABLE" in sound
    assert "Robust accuracy" in sound
    assert "WITHHELD" in masked
    assert "%" not in masked


def test_importing_starts_no_backend_and_loads_no_framework():
    script = (
        "import sys, jax, jaxrobust as jrb; jrb.PGD(), jrb.Linf(0.1); jrb.use_cpu_cores(3);"
        "print(len(jax.devices('cpu')), {'torch', 'flax', 'sklearn'} & set(sys.modules))"
    )
    assert python("-c", script).stdout.strip() == "3 set()"
