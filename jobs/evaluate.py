"""python jobs/evaluate.py STUDY [--data DIR] --out DIR"""

from bedwatch.cli import run_job

if __name__ == "__main__":
    run_job("evaluate")
