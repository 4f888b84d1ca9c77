-- Format version 2. Its table and column names are fixed, and differ from those in the code:
--   task: settings          wanted: required votes     given: vote count        lone: is pointwise
--   labeller: annotator     folded: normalized name    reply: a vote or a skip  ticket: idempotency key
--   shown: display order    wording: heading           item: a prompt with its completions
-- Two processes may create a store at once, so every statement is idempotent.
CREATE TABLE IF NOT EXISTS task (
    one INTEGER PRIMARY KEY CHECK (one = 1),
    salt TEXT NOT NULL,
    guidelines TEXT NOT NULL DEFAULT '',
    overlap REAL NOT NULL DEFAULT 1,
    plan TEXT NOT NULL DEFAULT '{}',  -- JSON: the --ask and --attributes of the last `annotate`.
    wanted INTEGER NOT NULL DEFAULT 0,  -- Sums over the questions, maintained by the triggers.
    given INTEGER NOT NULL DEFAULT 0
);
INSERT OR IGNORE INTO task (one, salt) VALUES (1, hex(randomblob(16)));

CREATE TABLE IF NOT EXISTS attributes (name TEXT PRIMARY KEY, lone INTEGER, wording TEXT NOT NULL DEFAULT '');
CREATE TABLE IF NOT EXISTS labellers (id INTEGER PRIMARY KEY, name TEXT NOT NULL, folded TEXT NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS media (name TEXT PRIMARY KEY, path TEXT NOT NULL, digest TEXT NOT NULL DEFAULT '');
CREATE TABLE IF NOT EXISTS items (
    id INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,
    body TEXT NOT NULL,
    media TEXT,  -- JSON: the SHA-256 of each file, by path. NULL without media.
    identity TEXT  -- A hash of the content, without the paths and the order of the completions.
);
CREATE INDEX IF NOT EXISTS items_by_identity ON items (identity) WHERE identity IS NOT NULL;

CREATE TABLE IF NOT EXISTS questions (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    attribute TEXT NOT NULL,
    item INTEGER NOT NULL REFERENCES items,
    notes TEXT NOT NULL,
    priority REAL NOT NULL,
    draw REAL NOT NULL,  -- Uniform in [0, 1), for stochastic rounding of a fractional overlap.
    wanted INTEGER NOT NULL,  -- 0 for a retired question, which is no longer in the data.
    votes INTEGER NOT NULL DEFAULT 0,
    replies INTEGER NOT NULL DEFAULT 0,  -- Votes and skips.
    seen TEXT NOT NULL DEFAULT ',',  -- The ids of the annotators who have responded, as ',2,5,'.
    UNIQUE (key, attribute)
);
CREATE INDEX IF NOT EXISTS open_questions ON questions (priority DESC, item, id, seen, votes, wanted)
    WHERE votes < wanted;
CREATE INDEX IF NOT EXISTS questions_of_item ON questions (item);

CREATE TRIGGER IF NOT EXISTS count_new AFTER INSERT ON questions BEGIN
    UPDATE task SET wanted = wanted + new.wanted;
END;
CREATE TRIGGER IF NOT EXISTS count_changed AFTER UPDATE OF wanted, votes ON questions BEGIN
    UPDATE task SET wanted = wanted + new.wanted - old.wanted,
        given = given + min(new.votes, new.wanted) - min(old.votes, old.wanted);
END;

-- An undone response keeps its row, so that a delayed retry of its request cannot restore it.
CREATE TABLE IF NOT EXISTS replies (
    id INTEGER PRIMARY KEY,
    ticket TEXT NOT NULL UNIQUE,
    question INTEGER NOT NULL REFERENCES questions,
    labeller INTEGER NOT NULL REFERENCES labellers,
    scores TEXT,  -- NULL is a skip.
    shown TEXT NOT NULL,
    time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    undone INTEGER NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX IF NOT EXISTS one_reply_each ON replies (question, labeller) WHERE NOT undone;
CREATE INDEX IF NOT EXISTS replies_of_labeller ON replies (labeller) WHERE NOT undone;
CREATE INDEX IF NOT EXISTS skips_of_labeller ON replies (labeller, question) WHERE NOT undone AND scores IS NULL;
