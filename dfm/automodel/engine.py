"""The training loop on AutoModel."""

from dfm.automodel.mesh import Mesh
from dfm.automodel.optimizer import Optimizer
from dfm.automodel.parameters import Parameters
from dfm.training.job import Job
from dfm.training.optimization import learning_rate


def run(job: Job) -> None:
    if job.folder or job.resume:  # the checkpointer takes seconds to import, as it brings in Transformers
        from dfm.automodel import checkpoints

    mesh = Mesh.build(job)
    parallel, data_rank, data_ranks = mesh.parallel, mesh.data.get_local_rank(), mesh.data.size()
    make_linear = None
    if fp8 := job.config.model.fp8:
        from dfm.automodel.fp8 import fp8_linears

        make_linear = fp8_linears(fp8, parallel, job.device)
    model = job.build_model(parallel, make_linear=make_linear)
    parameters = Parameters.place(model, mesh)
    optimizer = Optimizer(parameters, job.config)

    if parameters.frozen:
        parameters.fill(parameters.frozen, job.initial_weights)
    if job.resume:
        checkpoints.load(job.resume, optimizer)
    else:
        parameters.fill(parameters.masters, job.initial_weights)
        optimizer.start_average()
    parameters.publish()

    for step in job.steps(data_rank, data_ranks):
        for microbatch in step.microbatches:
            parameters.expect_backward(last=microbatch is step.microbatches[-1])
            microbatch.loss(model(microbatch.inputs), parallel).backward()
        lr = learning_rate(job.config, step.number)
        todo = job.finish_step(step, optimizer.step(step.number, lr), lr)
        if todo.save:
            checkpoints.save(job, step.number, optimizer)
        if todo.evaluate:
            job.evaluate(step.number, model, parallel, data_rank, data_ranks)
        if todo.stop:
            break
