package catalog

import (
	"fmt"
	"time"
)

// Work that kills the serving process, as by running it out of memory, would be resumed by each successor.
// So the record counts a run before it starts, and its end clears the count. What is left at a start counts deaths.

const (
	// maxDeaths is how many processes in a row may die during a generation's runs, with nothing gained.
	maxDeaths = 5
	// deathPause is how long after a start even `stage` is refused, since a client that was waiting asks again by itself.
	deathPause = time.Minute
)

// progress grows when a generation's runs get anywhere.
func (g *generation) progress() int64 {
	totals := g.data.Totals()
	return totals.Files + totals.LocalBytes
}

// beginAttempt returns once a successor would know of the run.
func (g *generation) beginAttempt() {
	progress := g.progress()
	g.edit(func(rec *record) {
		if progress > rec.Progress {
			rec.Attempts = 0
		}
		rec.Attempts++
		rec.Progress = progress
	})
	g.flush()
}

// endAttempt leaves the write to the run's conclusion, a sweep or Close.
func (g *generation) endAttempt() {
	g.edit(func(rec *record) { rec.Attempts, rec.Progress = 0, 0 })
}

// checkAttempts refuses a task whose run would probably kill this process too. Only a user's new request may try again.
func (t *task) checkAttempts() error {
	g := t.g
	rec := g.record()
	if rec.Attempts < maxDeaths || g.staging() || g.progress() > rec.Progress {
		return nil
	}
	askedAnew := t.job && !t.forReader && !t.unattended && g.c.since(g.c.opened) >= deathPause
	if askedAnew {
		return nil
	}
	err := fmt.Errorf("the daemon died %d times in a row while staging %s, so that is not resumed; "+
		"look in its log and the kernel's for the cause, such as a memory limit, and stage it again after a minute", rec.Attempts, g)
	if rec.ordered() {
		g.edit(func(rec *record) { rec.Wanted, rec.Requests = false, nil })
		g.c.log.Error("a version is not resumed", "version", g.String(), "error", err)
	}
	g.noteFailure(err, t.who, false)
	return err
}
