"""Two TensorFlow parameter servers with TFRA's hash tables, keyed by raw id."""

import tensorflow.compat.v1 as tf
from tensorflow_recommenders_addons import dynamic_embedding

from benchmarks.contenders.ports import free_ports
from benchmarks.contenders.trainer import Trainer
from benchmarks.harness.worker import Worker
from benchmarks.harness.workload import EPSILON, LEARNING_RATE, Floats, Ids, Workload

tf.disable_eager_execution()


class Server:
    def __init__(self, cluster: dict[str, list[str]], index: int) -> None:
        self._server = tf.distribute.Server(cluster, job_name="ps", task_index=index)


class Tfra(Trainer):
    """The step is one run of a graph, so no row passes through Python."""

    def __init__(self, workload: Workload) -> None:
        own, *others = [f"127.0.0.1:{port}" for port in free_ports(3)]
        cluster = {"worker": [own], "ps": others}
        self._servers = [Worker(f"{__name__}:Server", cluster, index) for index in range(len(others))]
        self._server = tf.distribute.Server(cluster, job_name="worker", task_index=0)
        table = dynamic_embedding.get_variable(
            "table",
            dim=workload.dim,
            devices=[f"/job:ps/replica:0/task:{index}/CPU:0" for index in range(len(others))],
            initializer=0.0,
            init_size=workload.capacity,
        )
        values = workload.gradients().reshape(-1, workload.dim)
        with tf.device("/job:worker/task:0"):
            ids = tf.placeholder(tf.int64, [None])
            initial = tf.placeholder(tf.float32, values.shape)
            gradients = tf.Variable(initial, trainable=False, use_resource=True)
            distinct, inverse = tf.unique(ids)
            rows, trainable = dynamic_embedding.embedding_lookup(
                table, distinct, name="lookup", return_trainable=True
            )
            embeddings = tf.gather(rows, inverse)
            with tf.control_dependencies([embeddings]):
                summed = tf.math.unsorted_segment_sum(gradients.read_value(), inverse, tf.size(distinct))
            # This Adagrad has no epsilon; starting at its square comes to the same.
            adagrad = tf.train.AdagradOptimizer(LEARNING_RATE, initial_accumulator_value=EPSILON**2)
            push = dynamic_embedding.DynamicEmbeddingOptimizer(adagrad).apply_gradients([(summed, trainable)])
            # Fetching one number keeps the gather from being pruned.
            step = [embeddings[0, 0], push]
        for server in self._servers:
            server.wait_until_built()
        session = tf.Session(self._server.target)
        session.run(tf.global_variables_initializer(), {initial: values})
        self._step = session.make_callable(step, [ids])
        self._lookup = session.make_callable(embeddings, [ids])

    def step(self, batch: Ids) -> None:
        self._step(batch.ravel())

    def movement(self, ids: Ids) -> Floats:
        return self._lookup(ids)
