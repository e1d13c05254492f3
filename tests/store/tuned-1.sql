-- A run of eke tune as schema 1 stored it. Never regenerate this: every later release must open it.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE profiles (
            model_id TEXT NOT NULL,
            machine_id TEXT NOT NULL,
            run INTEGER NOT NULL REFERENCES runs,
            settings TEXT NOT NULL,
            t_pp REAL NOT NULL,
            t_tg REAL NOT NULL,
            PRIMARY KEY (model_id, machine_id)
        );
INSERT INTO "profiles" VALUES('d0caa11ce99482173e150b2762de86c9','6bebd878479c0b17edf67b7979349bbd',1,'{"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": "on", "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "eke", "fa_head_split": null, "extra": []}',3.55931889264383353316e-03,3.60354360313475639843e-03);
CREATE TABLE runs (
            id INTEGER PRIMARY KEY,
            kind TEXT NOT NULL,
            started TEXT NOT NULL,
            finished TEXT,
            eke_version TEXT NOT NULL,
            model_id TEXT NOT NULL,
            model_path TEXT NOT NULL,
            machine_id TEXT NOT NULL,
            machine TEXT NOT NULL,
            engine_id TEXT NOT NULL,
            engine_path TEXT NOT NULL,
            workload TEXT NOT NULL,
            result TEXT
        );
INSERT INTO "runs" VALUES(1,'tune','2026-12-26T07:34:45.861+00:00','2026-12-26T07:34:46.977+00:00','0.1.0','d0caa11ce99482173e150b2762de86c9','/models/tiny-dense.gguf','6bebd878479c0b17edf67b7979349bbd','{"system": "Linux", "cpu": "AMD EPYC", "cores": 2, "threads": 2, "instructions": ["AVX", "AVX2", "F16C", "FMA", "AVX512"], "ram_bytes": 25273536512, "gpus": []}','ef3289140e5fc9a1180633080b24637f','/opt/llama.cpp/bin','{"depth": 256, "prompt": 64, "generate": 4}','{"version": 1, "run": 1, "command": ["/opt/llama.cpp/bin/llama-server", "-m", "/models/tiny-dense.gguf", "-c", "4096", "-np", "1", "-ub", "64", "-t", "2", "-fa", "on", "-ctk", "f16", "-ot", "^$=CPU"], "env": {"GGML_BACKEND_PATH": "/opt/eke/attention/eke_attention.so"}, "workload": {"depth": 256, "prompt": 64, "generate": 4}, "baseline": {"speed_pp": 10053.563567298112, "speed_tg": 753.4543991997577, "turn_seconds": 0.011674783297604279, "settings": {"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": null, "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "stock", "fa_head_split": null, "extra": []}}, "best": {"speed_pp": 17980.968249928657, "speed_tg": 1110.0184819521435, "turn_seconds": 0.00716286249577859, "settings": {"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": "on", "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "eke", "fa_head_split": null, "extra": []}}, "gain": 1.638172252273545, "interval": [1.0325287118628366, 2.5990641202386975], "pairs": 4, "steps": [{"change": "eke''s attention kernel", "verdict": "accepted", "detail": "", "lossy": false, "gain": 1.638172252273545, "interval": [1.0325287118628366, 2.5990641202386975], "pairs": 4, "speed_pp": 17980.968249928657, "speed_tg": 1110.0184819521435, "turn_seconds": 0.00716286249577859, "settings": {"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": "on", "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "eke", "fa_head_split": null, "extra": []}}], "rejected": [], "findings": [], "seconds": 1.8809665129997484}');
CREATE TABLE trials (
            id INTEGER PRIMARY KEY,
            run INTEGER NOT NULL REFERENCES runs,
            finished TEXT NOT NULL,
            settings TEXT NOT NULL,
            status TEXT NOT NULL,
            t_pp REAL,
            t_tg REAL,
            detail TEXT NOT NULL,
            log TEXT
        );
INSERT INTO "trials" VALUES(1,1,'2026-12-26T07:34:45.913+00:00','{"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": null, "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "stock", "fa_head_split": null, "extra": []}','ok',0.007358,0.008246,'','/data/eke/logs/20261226-073445-a21bad.log');
INSERT INTO "trials" VALUES(2,1,'2026-12-26T07:34:46.182+00:00','{"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": "on", "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "eke", "fa_head_split": null, "extra": []}','ok',0.003664,0.00396,'','/data/eke/logs/20261226-073445-240008.log');
INSERT INTO "trials" VALUES(3,1,'2026-12-26T07:34:46.328+00:00','{"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": "on", "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "eke", "fa_head_split": null, "extra": []}','ok',0.004354,4.54100000000000076499e-03,'','/data/eke/logs/20261226-073445-240008.log');
INSERT INTO "trials" VALUES(4,1,'2026-12-26T07:34:46.571+00:00','{"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": null, "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "stock", "fa_head_split": null, "extra": []}','ok',0.006823,4.565000000000000481e-03,'','/data/eke/logs/20261226-073446-b6a69b.log');
INSERT INTO "trials" VALUES(5,1,'2026-12-26T07:34:46.596+00:00','{"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": null, "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "stock", "fa_head_split": null, "extra": []}','ok',0.007053,0.006487,'','/data/eke/logs/20261226-073446-b6a69b.log');
INSERT INTO "trials" VALUES(6,1,'2026-12-26T07:34:46.768+00:00','{"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": "on", "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "eke", "fa_head_split": null, "extra": []}','ok',3.23700000000000029376e-03,0.003021,'','/data/eke/logs/20261226-073446-49a5db.log');
INSERT INTO "trials" VALUES(7,1,'2026-12-26T07:34:46.783+00:00','{"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": "on", "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "eke", "fa_head_split": null, "extra": []}','ok',0.003108,0.003104,'','/data/eke/logs/20261226-073446-49a5db.log');
INSERT INTO "trials" VALUES(8,1,'2026-12-26T07:34:46.954+00:00','{"context": 4096, "batch": null, "ubatch": 64, "threads": 2, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": null, "cache_k": "f16", "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "moe_cache_mib": null, "cache_ram": null, "checkpoints": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "stock", "fa_head_split": null, "extra": []}','ok',0.004638,3.25300000000000024899e-03,'','/data/eke/logs/20261226-073446-b96f70.log');
CREATE INDEX trials_of_run ON trials (run);
COMMIT;
