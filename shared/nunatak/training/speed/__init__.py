"""The fast paths of training, and the trial that checks them on the user's own device.

`choice` decides which paths a run takes. It asks `trial`, in the process of `trial_process`, to
compare each path with the plain step. The other modules are the paths themselves.
"""
