"""Python imports this at start-up. It installs the simulated GPU once torch has been imported."""

import importlib.machinery
import json
import os
import sys


def install():
    import simulated_gpu

    simulated_gpu.install(**json.loads(os.environ["SIMULATED_GPU"]))


class AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def import_and_install(module):
            import_torch(module)
            install()

        spec.loader.exec_module = import_and_install
        return spec


if "torch" in sys.modules:  # in a fork of the tests' warm_start server
    install()
else:
    sys.meta_path.insert(0, AfterTorch())
