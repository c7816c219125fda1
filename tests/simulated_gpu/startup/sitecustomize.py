"""Python imports this at start-up. It installs the simulated GPU once torch has been imported."""

import importlib.machinery
import json
import os
import sys


class AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def import_and_install(module):
            import simulated_gpu

            import_torch(module)
            simulated_gpu.install(**json.loads(os.environ["SIMULATED_GPU"]))

        spec.loader.exec_module = import_and_install
        return spec


sys.meta_path.insert(0, AfterTorch())
