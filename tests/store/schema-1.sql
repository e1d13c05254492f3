-- A history as schema 1 stored it. Never regenerate this: every later release must open it.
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
INSERT INTO "profiles" VALUES('m','23a65b26573bb8fa931371cf54c84665',1,'{"context": 512, "batch": null, "ubatch": null, "threads": null, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": null, "cache_k": null, "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "eke", "extra": ["--alias", "''); DROP TABLE runs; --"]}',1.5,2.5);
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
INSERT INTO "runs" VALUES(1,'tune','2026-12-25T13:38:10.012+00:00','2026-12-25T13:38:10.018+00:00','0.1.0','m','/models/m.gguf','23a65b26573bb8fa931371cf54c84665','{"system": "Linux", "cpu": "A CPU", "cores": 2, "threads": 4, "instructions": ["AVX2"], "ram_bytes": 8589934592, "gpus": []}','e','/engine','{"depth": 100, "prompt": 20, "generate": 10}','{"version": 1}');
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
INSERT INTO "trials" VALUES(1,1,'2026-12-25T13:38:10.016+00:00','{"context": 512, "batch": null, "ubatch": null, "threads": null, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": null, "cache_k": null, "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": "eke", "extra": ["--alias", "''); DROP TABLE runs; --"]}','ok',1.5,2.5,'','a.log');
INSERT INTO "trials" VALUES(2,1,'2026-12-25T13:38:10.017+00:00','{"context": null, "batch": null, "ubatch": null, "threads": null, "threads_batch": null, "gpu_layers": null, "slots": 1, "flash_attn": null, "cache_k": null, "cache_v": null, "tensor_split": null, "split_mode": null, "n_cpu_moe": null, "kv_unified": false, "swa_full": false, "rpc": null, "attention": null, "extra": []}','failed',NULL,NULL,'died',NULL);
CREATE INDEX trials_of_run ON trials (run);
COMMIT;
