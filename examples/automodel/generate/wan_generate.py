"""`dfm generate` as a script: `torchrun --nproc-per-node 8 wan_generate.py MODEL --prompt TEXT --out FILE`."""

from dfm.cli import new_app, run
from dfm.cli.generate import command

if __name__ == "__main__":
    app = new_app()
    app.command()(command)
    run(app)
