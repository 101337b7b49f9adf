"""``python -m research.calibration DATA [--op OP] [--write]``. It needs the train extra."""

import argparse
import json
from pathlib import Path

from gpucast_models.bundle.storage import SHIPPED, load_bundle
from gpucast_models.kernels.calibration.gaussian_process import PRIORS_FILE
from research.calibration.left_out import STUDIED, leave_out
from research.calibration.report import study
from research.calibration.trials import subjected


def main() -> None:
    parser = argparse.ArgumentParser(description="Score calibration on each GPU, left out in turn.")
    parser.add_argument("data", type=Path, nargs="+", help="the folder that `gpucast data fetch` filled")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--op", choices=STUDIED, action="append", help="study only this op")
    scope.add_argument("--write", action="store_true", help=f"replace {PRIORS_FILE.name}")
    asked = parser.parse_args()

    shipped = load_bundle(SHIPPED)
    trials = [trial for op in asked.op or STUDIED for trial in leave_out(asked.data, op, shipped)]
    learned = study(subjected(trials), lambda text: print(text, flush=True))
    if asked.write:
        PRIORS_FILE.write_text(json.dumps(learned, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
