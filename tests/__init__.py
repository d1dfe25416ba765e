import gc

# Importing TensorFlow and tracing graphs make millions of objects that stay. At Python's default of 700, looking
# through them takes a twentieth of the suite's time. This file also reaches the programs that tests start.
gc.set_threshold(50_000)
