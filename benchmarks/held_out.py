"""`evaluate`, with its checks, beside AutoAttack on networks that played no part in its tuning.

They are trained here with `perturb`. AutoAttack calls the JAX function, so only passes compare.
"""

import jax

import jaxrobust as jrb
from benchmarks import common, peer, trained

CASES = {
    "A wider CNN": (trained.Wide(), 0.3),
    "A vision transformer": (trained.Transformer(), 0.1),
}
ROWS = slice(5000, 5200)
KEYS = range(3)


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    jrb.use_cpu_cores()
    common.print_hardware()
    common.print_header("Network", "Correct", "Survivors: AutoAttack", "Ours", "Fewer passes")
    x, y = (array[ROWS] for array in trained.digits(data / "mnist_test.npz"))
    for name, (module, eps) in CASES.items():
        model = trained.trained(module, data, eps)
        threat = jrb.Linf(eps)
        reports = [jrb.evaluate(model, threat, x, y, key=jax.random.key(key)) for key in KEYS]
        ours = [common.Result.of(report, report.seconds) for report in reports]
        theirs = peer.autoattack(peer.in_torch(model), threat, x, y, peer.BATCH)
        fewer = theirs.passes / max(result.passes for result in ours)
        correct = f"{reports[0].counts.n_clean_correct} of {len(x)}"
        cells = correct, theirs, ", ".join(map(str, ours)), f"{fewer:.1f}x"
        common.print_row([f"{name}, Linf {eps}", *cells])


if __name__ == "__main__":
    main()
