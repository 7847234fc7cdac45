from lockstep._service.startup import run_command
from lockstep_gateway.server import run

if __name__ == "__main__":
    run_command("gateway", run)
