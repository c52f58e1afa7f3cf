# A synthetic retelling of Marin's move off Ray. Paths, pull request numbers and the order of events follow the
# public record. File contents, authors, hours and every node count but those of 2026-04-10 are made up.

opens: 2026-04-10
notice: >-
  Synthetic demo, modelled on Marin's move off Ray. Published figures: 339 READY nodes on 2026-04-10 (39 Ray by
  label, 271 Iris, 17 unlabelled workers), Ray's floors, twelve of the workload files of 04-07, and the 04-23 teardown
  counts. Authors, file contents, chips, the life of machines within each day, and all other counts are made up.

# Paths may start with one of these, and may hold {a,b} alternatives.
folders:
  MARIN: lib/marin/src/marin
  LEVANTER: lib/levanter/src/levanter
  FRAY: lib/fray/src/fray
  CLASSIFY: lib/marin/src/marin/processing/classification
  EVAL: lib/marin/src/marin/evaluation

# name: zone, the accelerator of `tpu_worker`, the sizes of the other pools, and the floors at the start
clusters:
  us-central1: [us-central1-a, v5p-8, [8, 16, 32, 64, 128, 256, 512, 1024], {worker: 1, 8: 12, 16: 1, 32: 1, 64: 1}]
  us-central1-vllm: [us-central1-a, v5p-8, [8, 16, 32, 64, 128], {worker: 1, 8: 2}]
  us-central2: [us-central2-b, v4-8, [16, 32, 64, 128, 256, 512, 1024], {worker: 4}]
  us-central2-staging: [us-central2-b, v4-8, [16, 32, 64, 128, 256, 512, 1024], {worker: 4}]
  us-central2-vllm: [us-central2-b, v4-8, [], {worker: 2}]
  big-run: [us-central2-b, v4-8, [128, 256, 512, 1024, 2048], {}]
  us-east1-d: [us-east1-d, v6e-4, [8, 16, 32, 64, 128, 256], {}]
  us-east1-d-vllm: [us-east1-d, v6e-8, [], {worker: 2}]
  us-east5: [us-east5-b, v6e-4, [8, 16, 32, 64, 128, 256], {}]
  us-east5-a: [us-east5-a, v5p-8, [8, 16, 32, 64, 128, 256, 512, 1024], {worker: 8, 8: 8}]
  us-east5-a-vllm: [us-east5-a, v5p-8, [8, 16, 32, 64, 128], {worker: 1, 8: 2}]
  us-east5-b-vllm: [us-east5-b, v6e-8, [], {worker: 2}]
  us-west4: [us-west4-a, v5litepod-4, [8, 16, 32, 64, 128, 256], {}]
  eu-west4: [europe-west4-b, v5litepod-4, [4, 8, 16, 32, 64, 128, 256], {worker: 4, 128: 1}]
  eu-west4-a: [europe-west4-a, v6e-4, [8, 16, 32, 64, 128, 256], {128: 2}]
  eu-west4-vllm: [europe-west4-b, v5litepod-4, [], {worker: 2}]
cluster_file_names: {us-east1-d: us-east1}

# A commit can `write` files, `touch` them, `swap` text in them, `drop` the lines that hold some text, `move` or
# `delete` them, and write the Ray `clusters` with their floors scaled and their pools capped.
commits:
  - at: 2025-11-10 10:00
    by: fray-maintainer
    title: Add Fray, with its Ray backends
    write:
      pyproject.toml: |
        [project]
        name = "marin-root"
        dependencies = [
          "marin-fray[ray]",
          "marin-iris",
        ]
        [tool.uv]
        override-dependencies = ["ray>=2.54"]
      uv.lock: |
        [[package]]
        name = "ray"
      lib/fray/pyproject.toml: |
        [project]
        name = "marin-fray"
        [project.optional-dependencies]
        ray = ["ray==2.54.0"]
        [project.scripts]
        fray = "fray.v1.cli:main"
        [dependency-groups]
        fray_test = ["ray[default]"]
      .pyrefly-baseline.json: '{"errors": ["lib/fray/src/fray/v1/job/context.py"]}'
      .agents/docs/fray-migration.md: Jobs are launched through `fray.v1.cluster`.
      .agents/projects/vllm-docker.md: Logbook. Ran with `ray up infra/marin-us-east5-b-vllm.yaml`.
      FRAY/__init__.py: from fray.v2 import current_client
      FRAY/cluster/__init__.py: from fray.v2.types import ResourceConfig
      FRAY/v1/{__init__,fn_thunk,isolated_env,queue/base,queue/file,queue/http}.py: ""
      FRAY/v1/cluster/{base,device_flops,local_cluster,ray/__init__,ray/auth,ray/config,ray/deps}.py: ""
      FRAY/v1/cluster/ray/{dashboard,dashboard_proxy,tpu/__init__}.py: ""
      FRAY/v1/cluster/ray/{resources,tpu/execution}.py: |
        import ray
        nodes = ray.get(ray.remote(ray.nodes).remote())
      FRAY/v1/cluster/ray/cluster.py: |
        import ray
        from . import auth, config, dashboard, dashboard_proxy, deps, resources
        from .tpu import execution
      FRAY/v1/cluster/__init__.py: |
        from . import base, local_cluster
        from .. import fn_thunk, isolated_env
        from .ray.cluster import current_cluster
      FRAY/v1/cli.py: from fray.v1.cluster import current_cluster
      FRAY/v1/job/__init__.py: from .context import get_default_job_ctx
      FRAY/v1/job/context.py: |
        try:
            import ray
        except ImportError:
            ray = None
      FRAY/v2/__init__.py: from fray.v2 import actor, client, device_flops, iris_backend, local_backend
      FRAY/v2/{types,actor,device_flops,local_backend}.py: ""
      FRAY/v2/iris_backend.py: from iris.client import IrisClient
      FRAY/v2/client.py: |
        def current_client():
            try:
                import ray
                from fray.v2.ray_backend import backend
            except ImportError:
                return None
      FRAY/v2/ray_backend/{__init__,auth,dashboard_proxy,deps,fn_thunk}.py: ""
      FRAY/v2/ray_backend/{context,dashboard,resources,tpu}.py: |
        import ray
        def wait(task): return ray.get(task)
      FRAY/v2/ray_backend/backend.py: |
        import ray
        from . import auth, context, dashboard, dashboard_proxy, deps, fn_thunk, resources, tpu
      lib/fray/tests/{conftest,test_cluster,test_queue,test_isolated_env,test_job_context,test_device_flops}.py: import fray.v1
      lib/fray/tests/test_v2_client.py: from fray.v2 import current_client
  - at: 2025-11-24 15:00
    by: infra-maintainer
    title: Add the cluster configs and operator tooling
    clusters: {floors: 1}
    write:
      infra/marin-{cluster,vllm}-template.yaml: |
        cluster_name: {{NAME}}
        provider: {type: gcp}
        available_node_types:
        {% for pool in pools %}
      infra/marin-tmux.sh: ray dashboard infra/marin-us-central2.yaml
      infra/README.md: |
        ## Maintaining a Ray Cluster
        Rebuild with `make cluster_docker`, then run `scripts/ray/cluster.py restart`.
        ## Artifact Registry clean-up
      Makefile: "test:\n\tRAY_ADDRESS= pytest\ncluster_docker: cluster_tag\n\tdocker build -f docker/marin/Dockerfile.cluster .\ncluster_tag:\n\techo cluster_tag"
      docker/marin/Dockerfile.cluster: FROM rayproject/ray:2.53.0-py311-cpu
      .github/workflows/marin-cleanup-tpus.yaml: "jobs: {clean: {steps: [{run: python scripts/ray/cleanup_workers.py}]}}"
      .github/workflows/docker-images.yaml: |
        jobs:
          iris-images: {steps: [{run: docker build lib/iris}]}
          marin-cluster-images: {steps: [{run: make cluster_docker}]}
      .github/workflows/marin-itest.yaml: "jobs: {test: {steps: [{run: python tests/integration_test.py}]}}"
      docs/dev-guide/rebuilding-cluster.md: |
        Build the image with `make cluster_docker`.
        Restart with `scripts/ray/cluster.py`, or with `ray down` and then `ray up`.
      docs/tutorials/first-experiment.md: Submit it with `lib/marin/src/marin/run/ray_run.py`.
      .agents/skills/{babysit-ray-job,dev-tpu}/SKILL.md: Launch with `ray_run`, and get a TPU with `scripts/ray/dev_tpu.py`.
      MARIN/cluster/__init__.py: from .config import RayClusterConfig
      MARIN/cluster/config.py: |
        class RayClusterConfig: ...
        def update_cluster_configs(): return "infra/marin-*.yaml"
      MARIN/cluster/gcp.py: |
        def find_tpu_by_ip(): ...
        def terminate_tpus_in_cluster(): ...
        def terminate_head_node(): ...
        def delete_tpu_node(): ...
      MARIN/cluster/ray.py: import ray
      MARIN/run/ray_run.py: |
        from ray.job_submission import JobSubmissionClient
        from marin.cluster import config
        from marin.cluster.ray import dashboard
        client = JobSubmissionClient()
      scripts/ray/{cluster,dev_tpu,cleanup_workers}.py: |
        import ray
        from marin.cluster import config, gcp
        ray.init()
        nodes = ray.nodes()
      scripts/debug/inspect_data.py: |
        def submit():
            from ray.job_submission import JobSubmissionClient
      scripts/gcp-ssh: "#!/usr/bin/env python3\nfrom marin.cluster import gcp"
  - at: 2025-12-08 11:00
    by: levanter-maintainer
    title: Bring Levanter into the workspace
    write:
      LEVANTER/distributed.py: |
        import ray
        class RayConfig: ...
        ray.init()
        ray.shutdown()
      LEVANTER/trainer.py: |
        from levanter import distributed
        from levanter.callbacks import _metrics
        from levanter.distributed import RayConfig
      LEVANTER/callbacks/_metrics.py: |
        from fray.v1.cluster.device_flops import device_flops
        peak = device_flops("v4")
      LEVANTER/main/cache_dataset.py: |
        from levanter.distributed import RayConfig
        class CacheConfig(RayConfig): ...
      LEVANTER/infra/ray_tpu.py: import ray
      lib/levanter/infra/launch_on_ray.py: |
        from ray.dashboard.modules.job.sdk import JobSubmissionClient
        from levanter.infra import ray_tpu
      MARIN/inference/vllm_server.py: |
        def find_tpu():
            try:
                from ray._private.accelerators import TPUAcceleratorManager
            except Exception:
                return None
      MARIN/export/levanter_checkpoint.py: |
        from fray.v1.cluster import current_cluster
        current_cluster().launch()
      experiments/{defaults,llama,speedrun/train,scaling/isoflop,ferries/daily}.py: |
        from levanter.trainer import TrainerConfig
        from marin.execution.executor import executor_main
  - at: 2025-12-15 09:00
    by: execution-maintainer
    title: Add the executor, Zephyr and their tests
    write:
      MARIN/execution/executor.py: |
        from fray.v2 import current_client
        def is_remote(step):
            import ray
            return isinstance(step, ray.remote_function.RemoteFunction) and ray.get(step)
      lib/zephyr/src/zephyr/cli.py: 'COMMAND = ["python", "-m", "marin.run.ray_run"]'
      lib/zephyr/tests/conftest.py: from fray.v2.ray_backend.backend import RayClient
      tests/{conftest,transform/conftest,datakit/download/conftest}.py: |
        from fray.v1.cluster import create_cluster
        cluster = create_cluster()
      tests/integration_test.py: import ray
  - at: 2026-01-12 14:00
    by: data-maintainer
    title: Add classification inference
    write:
      CLASSIFY/autoscaler.py: |
        import ray
        from ray.exceptions import RayActorError
        from ray.util.queue import Queue
        from marin.processing.classification import classifier
        def scale(tasks: Queue, results: Queue):
            try:
                return ray.get(ray.wait(tasks))
            except RayActorError:
                ray.kill(tasks)
      CLASSIFY/classifier.py: |
        import ray
        @ray.remote
        class Classifier: ...
      CLASSIFY/inference.py: |
        import ray
        from ray.util.queue import Queue
        from marin.processing.classification import autoscaler
        @ray.remote
        def classify(shard): return ray.get(autoscaler.scale(Queue(), Queue()))
      CLASSIFY/fasttext/train_fasttext.py: |
        from fray.v1.cluster import current_cluster
        current_cluster().launch()
      tests/processing/classification/deduplication/test_fuzzy.py: from fray.v1.job import get_default_job_ctx
  - at: 2026-01-26 10:00
    by: eval-maintainer
    title: Add the evaluators
    write:
      EVAL/evaluators/evaluator.py: |
        from fray.v1.cluster import current_cluster
        def launch_with_ray(): current_cluster().launch()
      EVAL/evaluators/{harbor,simple,levanter_tpu,evalchemy}_evaluator.py: |
        from fray.v1.cluster import current_cluster
        from .evaluator import Evaluator
        current_cluster().launch()
      EVAL/evaluators/levanter_lm_eval_evaluator.py: |
        from fray.v1.cluster.ray.deps import build_runtime_env_for_packages
        from levanter.distributed import RayConfig
        environment = build_runtime_env_for_packages()
      EVAL/evaluators/lm_evaluation_harness_evaluator.py: |
        from fray.v1.cluster.ray.deps import build_runtime_env_for_packages
        from marin.inference import vllm_server
        environment = build_runtime_env_for_packages()
      EVAL/run.py: |
        from fray.cluster import ResourceConfig
        from fray.v1.cluster import ResourceConfig as V1ResourceConfig
        from marin.evaluation.evaluators import evaluator
        resources = V1ResourceConfig()
      MARIN/inference/vllm_smoke_test.py: |
        from fray.v1.cluster import current_cluster
        current_cluster().launch()
      experiments/evals/evals.py: |
        from marin.evaluation import run
        from marin.evaluation.evaluators import evalchemy_evaluator, harbor_evaluator, simple_evaluator
        from marin.evaluation.evaluators import levanter_lm_eval_evaluator, levanter_tpu_evaluator
        from marin.evaluation.evaluators import lm_evaluation_harness_evaluator
      experiments/release.py: |
        from marin.export import levanter_checkpoint
        from marin.inference import vllm_smoke_test
  - at: 2026-02-02 16:00
    by: logprob-maintainer
    title: Add logprob evals
    write:
      EVAL/{log_probs,save_logprobs,visualize}.py: |
        from fray.v1.cluster import current_cluster
        from levanter.distributed import RayConfig
        trainer = TrainerConfig(ray=RayConfig())
        current_cluster().launch()
      experiments/evals/logprobs.py: from marin.evaluation import log_probs, save_logprobs, visualize
  - at: 2026-02-09 13:00
    by: rl-maintainer
    title: Add the RL pipeline
    write:
      MARIN/rl/{rl_job,train_worker,rollout_worker,curriculum,weight_transfer/arrow_flight}.py: |
        from fray.v1.job import get_default_job_ctx
        actor = get_default_job_ctx().create_actor()
        peers = get_default_job_ctx().get(actor)
      MARIN/rl/weight_transfer/jax.py: |
        from fray.v1.job import get_default_job_ctx
        MODE = "JAX_TRANSFER_SERVER"
        server = get_default_job_ctx().create_actor()
      MARIN/rl/rl_experiment_utils.py: |
        from levanter.distributed import RayConfig
        from marin.rl import rl_job
      MARIN/rl/scripts/evaluate_environment.py: |
        import levanter
        from fray.v1.cluster import current_cluster
        CONFIG = levanter.distributed.RayConfig()
        if __name__ == "__main__": ...
      tests/rl/{test_weight_transfer,test_jax_transfer_multiprocess}.py: from fray.v1.job import get_default_job_ctx
      tests/rl/integration/test_iris_integration.py: import ray
      experiments/rl/math.py: |
        from marin.rl import curriculum, rl_experiment_utils, rollout_worker, train_worker
        from marin.rl.weight_transfer import arrow_flight
  - at: 2026-02-16 12:00
    by: iris-maintainer
    title: Add Iris's production config
    write:
      lib/iris/src/iris/client.py: ""
      lib/iris/examples/marin.yaml: |
        platform: {label_prefix: marin}
        scale_groups:
          tpu_v5p_8: {min_slices: 0, max_slices: 2048, zones: [us-central1-a, us-east5-a], resources: {device_variant: v5p-8}}
          tpu_v5p_64: {min_slices: 0, max_slices: 256, zones: [us-central1-a, us-east5-a], resources: {device_variant: v5p-64}}
          tpu_v4_8: {min_slices: 0, max_slices: 2048, zones: [us-central2-b], resources: {device_variant: v4-8}}
          tpu_v5e_4: {min_slices: 1, max_slices: 1024, zones: [europe-west4-b, us-west4-a], resources: {device_variant: v5litepod-4}}
          tpu_v5e_128: {min_slices: 0, max_slices: 32, zones: [europe-west4-b, us-west4-a], resources: {device_variant: v5litepod-128}}
          tpu_v6e_4: {min_slices: 1, max_slices: 1024, zones: [europe-west4-a, us-east1-d, us-east5-b], resources: {device_variant: v6e-4}}
          tpu_v6e_128: {min_slices: 0, max_slices: 32, zones: [europe-west4-a, us-east1-d, us-east5-b], resources: {device_variant: v6e-128}}
  - {at: 2026-03-04 10:00, by: inference-maintainer, title: Wait for the vLLM server to be healthy, touch: ["MARIN/inference/vllm_{server,smoke_test}.py"]}
  - {at: 2026-03-10 15:00, by: harness-maintainer, title: Support chat templates in lm-eval, touch: [EVAL/evaluators/*lm_eval*]}
  - {at: 2026-03-12 11:00, by: levanter-maintainer, title: Shard the logprob visualiser, touch: ["EVAL/{log_probs,visualize}.py"]}
  - {at: 2026-03-17 09:00, by: "nightshift[bot]", title: Update licence headers, touch: ["lib/**.py"]}
  - {at: 2026-03-20 14:00, by: rl-maintainer, title: Resume RL runs from checkpoints, touch: ["MARIN/rl/{rl_job,train_worker,rl_experiment_utils}.py"]}
  - at: 2026-03-26 17:00
    by: iris-maintainer
    title: Halve Ray's floors and raise Iris's (#4175)
    clusters: {floors: 0.5}
    swap:
      lib/iris/examples/marin.yaml:
        "v5p_8: {min_slices: 0": "v5p_8: {min_slices: 8"
        "v4_8: {min_slices: 0": "v4_8: {min_slices: 2"
        "v5e_4: {min_slices: 1": "v5e_4: {min_slices: 3"
        "128: {min_slices: 0": "128: {min_slices: 1"
  - {at: 2026-04-02 10:00, by: migration-lead, title: Drop the Ray babysitting skill (#4351), delete: [.agents/skills/babysit-ray-job/*]}
  - at: 2026-04-03 12:00
    by: logprob-maintainer
    title: Move the logprob evals to Fray v2 (#4398)
    swap: {"EVAL/{log_probs,save_logprobs}.py": &v2 {fray.v1.cluster: fray.v2, fray.v1.job: fray.v2}}
    touch: ["EVAL/{log_probs,save_logprobs}.py"]
  - {at: 2026-04-07 09:00, by: iris-maintainer, title: Keep spare slices on top of demand (#4519), swap: {lib/iris/examples/marin.yaml: {min_slices: buffer_slices}}}
  - {at: 2026-04-08 11:00, by: data-maintainer, title: Test text normalisation, write: {tests/datakit/test_normalize.py: from fray.v1.job import get_default_job_ctx}}
  - at: 2026-04-08 16:00
    by: rl-maintainer
    title: Move the RL workers to Fray v2 (#3960)
    swap: {"MARIN/rl/{rl_job,train_worker,rollout_worker,curriculum,weight_transfer/arrow_flight}.py": *v2, tests/rl/test_weight_transfer.py: *v2}
  - at: 2026-04-09 14:00
    by: migration-lead
    title: Run the integration test on Iris (#4601)
    delete: [tests/integration_test.py]
    write: {tests/integration/test_pipeline.py: from iris.client import IrisClient}
  - {at: 2026-04-10 09:00, by: migration-lead, title: Cap Ray's warm pools and zero their floors (#4604), clusters: {floors: 0, capped: warm}}
  - {at: 2026-04-10 13:00, by: migration-lead, title: Cap the remaining Ray pools (#4623), clusters: {floors: 0, capped: all}}
  - {at: 2026-04-10 16:00, by: migration-lead, title: Delete classification inference and fastText (#4642), delete: [CLASSIFY/*]}
  - at: 2026-04-10 18:00
    by: migration-lead
    title: Delete the cache builder and vLLM's Ray fallback (#4648)
    delete: [LEVANTER/main/cache_dataset.py]
    swap: {MARIN/inference/vllm_server.py: {ray._private.accelerators: iris.client}}
  - {at: 2026-04-13 10:00, by: migration-lead, title: Point CI at the new integration test, swap: {.github/workflows/marin-itest.yaml: {integration_test.py: integration/test_pipeline.py}}}
  - at: 2026-04-16 15:00
    by: migration-lead
    title: Remove RayConfig (#4815)
    drop: {"*.py": [RayConfig], LEVANTER/distributed.py: [import ray, ray.init, ray.shutdown]}
    swap: {EVAL/visualize.py: *v2}
  - {at: 2026-04-18 12:00, by: eval-maintainer, title: Run Evalchemy on Iris (#4894), swap: {EVAL/evaluators/evalchemy_evaluator.py: *v2}}
  - at: 2026-04-20 09:00
    by: migration-lead
    title: Remove the eval launch scaffolding (#4953)
    drop: {EVAL/*: [fray.v1, launch_with_ray, build_runtime_env]}
  - at: 2026-04-20 11:00
    by: migration-lead
    title: Swap v1 for v2 where it is trivial (#4970)
    swap: {LEVANTER/callbacks/_metrics.py: *v2, "tests/*{conftest,test_normalize,test_fuzzy}.py": *v2}
  - {at: 2026-04-20 13:00, by: migration-lead, title: Delete the dead RL script (#4975), delete: [MARIN/rl/scripts/*]}
  - {at: 2026-04-20 15:00, by: migration-lead, title: Drop JAX weight transfer (#4979), delete: [MARIN/rl/weight_transfer/jax.py, tests/rl/test_jax_*]}
  - {at: 2026-04-20 17:00, by: migration-lead, title: Port export and the vLLM smoke test (#4983), swap: {"MARIN/{export/levanter_checkpoint,inference/vllm_smoke_test}.py": *v2}}
  - at: 2026-04-22 08:00
    by: migration-lead
    title: Delete Marin's Ray glue (#5028)
    delete: [MARIN/cluster/ray.py]
    drop: {MARIN/execution/executor.py: [is_remote, import ray, ray.get], MARIN/run/ray_run.py: [marin.cluster.ray]}
  - {at: 2026-04-22 09:00, by: migration-lead, title: Delete Levanter's Ray TPU code (#5031), delete: [LEVANTER/infra/ray_tpu.py, lib/levanter/infra/*]}
  - {at: 2026-04-22 11:00, by: migration-lead, title: Delete the hybrid test (#5068), delete: [tests/rl/integration/*]}
  - at: 2026-04-22 13:00
    by: migration-lead
    title: Delete Ray's operator tooling (#5089)
    delete: [scripts/ray/*, scripts/debug/*, docker/marin/*, .github/workflows/marin-cleanup-tpus.yaml]
    drop: {"{Makefile,.github/workflows/docker-images.yaml}": [cluster]}
  - {at: 2026-04-22 15:00, by: migration-lead, title: Sweep Ray out of the docs (#5076), drop: {"{docs,.agents/skills}/*": [ray_run, scripts/ray/]}}
  - {at: 2026-04-22 18:00, by: migration-lead, title: Delete the launcher (#5087), delete: [MARIN/run/*], drop: {lib/zephyr/*: [ray_run]}}
  - at: 2026-04-23 07:00
    by: migration-lead
    title: Delete the dead cluster helpers (#5131)
    delete: [MARIN/cluster/config.py]
    drop: {MARIN/cluster/*: [RayClusterConfig, terminate_, delete_tpu_node]}
  - {at: 2026-04-23 09:00, by: migration-lead, title: Delete the cluster configs (#5132), delete: [infra/marin-*], drop: {infra/README.md: [Ray, scripts/ray]}}
  - at: 2026-04-23 16:00
    by: migration-lead
    title: Delete Fray v1 (#4453) (#5137)
    delete: [FRAY/v1/*, "lib/fray/tests/{conftest,test_cluster,test_queue,test_isolated_env,test_job_context,test_device_flops}.py"]
    drop: {lib/fray/pyproject.toml: [fray.v1]}
    write: {.pyrefly-baseline.json: '{"errors": []}'}
  - at: 2026-04-23 18:00
    by: migration-lead
    title: Delete v2's Ray backend (#5138)
    delete: [FRAY/v2/ray_backend/*]
    drop: {lib/fray/pyproject.toml: [ray==, "ray[default]"], "{lib/zephyr/tests/conftest,lib/fray/src/fray/v2/client}.py": [ray_backend]}
    swap: {pyproject.toml: {"marin-fray[ray]": marin-fray}, FRAY/v2/client.py: {import ray: import iris}}
  - at: 2026-04-23 20:00
    by: migration-lead
    title: Rename fray.v2 to fray (#4453) (#5140)
    move: {FRAY/v2/: FRAY/, lib/fray/tests/test_v2_: lib/fray/tests/test_}
    swap: {"*.py": {fray.v2: fray}}
  - {at: 2026-05-04 10:00, by: migration-lead, title: Delete the stale migration guide (#4465), delete: [.agents/docs/*, docs/dev-guide/rebuilding-cluster.md]}

cloud:
  project: hai-gcp-models
  project_number: "100000000001"
  first_day: 2026-03-01
  last_day: 2026-05-04
  missed_days: [2026-03-14, 2026-03-15, 2026-03-16]
  first_day_of_reads: 2026-03-17
  hour: 14
  # Counts are given on some days, and run in straight lines between them.
  days: [2026-03-01, 2026-03-25, 2026-03-29, 2026-04-03, 2026-04-10, 2026-04-14, 2026-04-23, 2026-05-04]
  # cluster, pool, counts, and the state if it is not READY
  ray:
    - [us-central1, worker, [14, 12, 8, 6, 3, 0, 0, 0]]
    - [us-central1, 8, [34, 30, 18, 12, 4, 0, 0, 0]]
    - [us-central1, 16, [5, 4, 3, 3, 2, 0, 0, 0]]
    - [us-central1, 32, [4, 4, 3, 2, 2, 0, 0, 0]]
    - [us-central1, 64, [6, 6, 5, 5, 4, 0, 0, 0]]
    - [us-east5-a, worker, [18, 16, 9, 7, 4, 0, 0, 0]]
    - [us-east5-a, 8, [16, 14, 8, 6, 4, 0, 0, 0]]
    - [us-east5, worker, [26, 22, 18, 14, 5, 0, 0, 0]]
    - [us-east5, worker, [0, 0, 0, 0, 7, 0, 0, 0], DELETING]
    - [us-central2, worker, [16, 12, 7, 5, 3, 0, 0, 0]]
    - [us-central2-staging, worker, [4, 4, 2, 2, 2, 0, 0, 0]]
    - [eu-west4, worker, [14, 12, 6, 5, 3, 0, 0, 0]]
    - [eu-west4, worker, [3, 4, 3, 3, 2, 0, 0, 0], PREEMPTED]
    - [eu-west4-a, 128, [4, 3, 2, 2, 1, 0, 0, 0]]
    - [us-east1-d-vllm, worker, [4, 4, 2, 2, 2, 0, 0, 0]]
  # pool, zone, accelerator, counts
  iris:
    - [tpu_v5p_8, us-central1-a, v5p-8, [18, 26, 42, 50, 62, 74, 80, 84]]
    - [tpu_v5p_8, us-east5-a, v5p-8, [12, 18, 32, 38, 46, 55, 58, 60]]
    - [tpu_v5p_64, us-central1-a, v5p-64, [1, 2, 4, 5, 8, 12, 13, 14]]
    - [tpu_v4_8, us-central2-b, v4-8, [6, 10, 18, 22, 28, 33, 34, 36]]
    - [tpu_v5e_4, europe-west4-b, v5litepod-4, [16, 22, 30, 35, 41, 44, 46, 45]]
    - [tpu_v5e_4, us-west4-a, v5litepod-4, [10, 14, 18, 20, 24, 27, 26, 28]]
    - [tpu_v5e_128, europe-west4-b, v5litepod-128, [0, 1, 2, 3, 4, 4, 5, 5]]
    - [tpu_v6e_4, us-east5-b, v6e-4, [8, 14, 20, 26, 33, 38, 40, 42]]
    - [tpu_v6e_4, us-east1-d, v6e-4, [8, 10, 14, 17, 20, 22, 22, 24]]
    - [tpu_v6e_128, europe-west4-a, v6e-128, [0, 1, 3, 4, 5, 6, 7, 7]]
  # name, zone, accelerator, labels, counts
  other:
    - [ray-worker-manual, us-central2-b, v4-128, {}, [16, 16, 16, 16, 16, 0, 0, 0]]
    - [ray-worker-manual, us-central2-b, v4-2048, {}, [1, 1, 1, 1, 1, 1, 1, 1]]
    - [tpu-ci, us-west4-a, v5litepod-4, {tpu-ci-managed: "true"}, [6, 6, 6, 6, 6, 6, 6, 6]]
    - [worker, us-west4-a, v5litepod-16, {}, [2, 2, 2, 2, 2, 0, 0, 0]]
    - [dev-tpu, us-east5-a, v5p-8, {}, [5, 6, 5, 4, 4, 0, 0, 0]]
  teardown: 2026-04-23
  heads: [us-west4, eu-west4-a, eu-west4, us-central2-staging, us-central2-vllm, us-central2, us-east1-d-vllm, us-central1, us-east5-a]
  lasting_heads: [big-run]
  firewall_rules: 34
  secrets:
    - RAY_AUTH_TOKEN
    - RAY_AUTH_TOKEN_STAGING
    - RAY_CLUSTER_GOOGLE_CLOUD_OPS_AGENT_CONFIG
    - RAY_CLUSTER_PRIVATE_KEY
    - RAY_CLUSTER_PUBLIC_KEY
    - RAY_GCP_CREDENTIALS
    - HF_TOKEN
  digests: {us-central1: 31, us-central2: 34, us-east1: 22, us-east5: 27, us-west4: 21, europe-west4: 28}
