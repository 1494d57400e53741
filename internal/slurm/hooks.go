package slurm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"stagefs/internal/api"
	"stagefs/internal/text"
	"stagefs/internal/units"
)

const (
	// leastPatience is how long the daemon has to take a lease, however short the wait for data.
	leastPatience  = 2 * time.Second
	epilogPatience = 4 * time.Second
	statusPatience = time.Second
)

// Hooks holds what the three hooks share.
type Hooks struct {
	Client *api.Client
	Getenv func(name string) string
	Log    func(line string) // for the operator; each line is printable
}

func (h Hooks) number(name string) (uint32, error) {
	n, err := strconv.ParseUint(h.Getenv(name), 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%s is %q and not a number: this command is for Slurm to run", name, h.Getenv(name))
	}
	return uint32(n), nil
}

func (h Hooks) job() (string, error) {
	id, err := h.number("SLURM_JOB_ID")
	return strconv.FormatUint(uint64(id), 10), err
}

// Prolog leases and starts staging what the job asks for, as its user, and waits for the data up to wait.
func (h Hooks) Prolog(ctx context.Context, wait time.Duration) error {
	job, err := h.job()
	if err != nil {
		return err
	}
	store := storeBeside(h.Client.Socket())
	refs := Requests(h.Getenv("SLURM_JOB_COMMENT"), h.Getenv("SLURM_JOB_EXTRA"))
	if len(refs) == 0 {
		return store.remove(job) // a requeued job keeps its ID
	}
	// An empty Actor would be root itself.
	uid, err := h.number("SLURM_JOB_UID")
	if err != nil {
		return err
	}
	request := api.StageRequest{Job: job, Prompt: true, Actor: api.Actor{User: strconv.FormatUint(uint64(uid), 10)}}
	if gid, err := h.number("SLURM_JOB_GID"); err == nil {
		request.GID = &gid
	}
	outcomes := make([]outcome, min(len(refs), maxRequests+1))
	var requests sync.WaitGroup
	for i := range outcomes {
		if i == maxRequests {
			outcomes[i] = outcome{Ref: text.Raw(refs[i]), Problem: text.Raw(fmt.Sprintf(
				"a job may ask for %d versions, so this one and any after it were left out", maxRequests))}
			break
		}
		requests.Go(func() {
			defer func() { // the caller cannot recover a panic of this goroutine
				if cause := recover(); cause != nil {
					outcomes[i] = outcome{Ref: text.Raw(refs[i]), Problem: text.Raw(fmt.Sprint("internal error: ", cause))}
				}
			}()
			outcomes[i] = h.stage(ctx, request, refs[i], wait)
		})
	}
	requests.Wait()
	err = store.write(job, uid, outcomes)
	for _, o := range outcomes {
		result := string(o.State)
		if o.Problem != "" {
			result = text.Printable(o.Problem)
		}
		h.Log(fmt.Sprintf("job %s: %s: %s", job, text.Printable(o.Ref), result))
	}
	return err
}

func (h Hooks) resolve(ref string) (text.Raw, error) {
	name := strings.TrimRight(ref, "/")
	switch dir := h.Getenv("SLURM_JOB_WORK_DIR"); {
	case ref == "":
		return "", errors.New("no name follows stagefs: (write stagefs:DATASET@VERSION, without a space)")
	case filepath.IsAbs(ref):
		return text.Raw(filepath.Clean(ref)), nil
	case !strings.Contains(name, "/") && name != "." && name != "..":
		return text.Raw(name), nil
	case filepath.IsAbs(dir):
		return text.Raw(filepath.Join(dir, ref)), nil
	}
	return "", errors.New("the job's working directory is not known here: write an absolute path")
}

func (h Hooks) stage(ctx context.Context, request api.StageRequest, ref string, wait time.Duration) outcome {
	o := outcome{Ref: text.Raw(ref)}
	resolved, err := h.resolve(ref)
	if err != nil {
		o.Problem = text.Raw(err.Error())
		return o
	}
	request.Refs = []text.Raw{resolved}
	until, patience := time.Now().Add(wait), max(wait, leastPatience)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var enough *time.Timer // set by the first event, which shows that the lease is taken
	list, err := h.Client.Stage(ctx, request, func(versions []api.Status) {
		o.Path, o.State = versions[0].Path, versions[0].State
		if enough == nil {
			enough = time.AfterFunc(time.Until(until), cancel)
		}
	})
	if enough != nil {
		enough.Stop()
	}
	switch outwaited := errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded); {
	case err == nil && len(list.Versions) == 1:
		o.Path, o.State = list.Versions[0].Path, list.Versions[0].State
	case err == nil:
		o.Problem = "the daemon's answer names no version"
	case outwaited && enough != nil: // staging goes on
	case outwaited:
		o.Problem = text.Raw("no answer within " + units.Duration(patience) + ", so the NAS or the daemon may be down: run `stagefs stage` in the job")
	default:
		o.Problem = text.Raw(err.Error())
	}
	return o
}

// TaskProlog writes the lines that give a task its paths, and tell its user what went wrong.
func (h Hooks) TaskProlog(ctx context.Context, out io.Writer) error {
	job, err := h.job()
	if err != nil {
		return err
	}
	outcomes, err := storeBeside(h.Client.Socket()).read(job)
	if err != nil {
		return err
	}
	if _, err := io.WriteString(out, exports(outcomes)); err != nil {
		return err
	}
	if local := h.Getenv("SLURM_LOCALID"); local != "" && local != "0" {
		return nil // one task a node does the telling
	}
	ctx, cancel := context.WithTimeout(ctx, statusPatience)
	defer cancel()
	for i, o := range outcomes {
		if o.Problem != "" || o.State == api.Ready {
			continue
		}
		// It was still staging when the prolog ended.
		list, err := h.Client.Status(ctx, api.RefRequest{Ref: o.Path})
		if err != nil || len(list.Versions) != 1 {
			continue
		}
		switch v := &list.Versions[0]; {
		case v.Error != nil:
			outcomes[i].Problem = v.Error.Message
		case v.Unleased == "" && !v.Listed && strings.Contains(string(o.Ref), "@fp-"):
			outcomes[i].Problem = "its fingerprint is still being checked; `stagefs stage` in the job waits for that"
		default:
			outcomes[i].Problem = v.Unleased
		}
	}
	_, err = io.WriteString(out, complaints(outcomes))
	return err
}

// Epilog ends the job's leases and logs the traffic of its versions.
// It goes by the job's ID alone, since a user can change the comment in mid-job.
func (h Hooks) Epilog(ctx context.Context) error {
	job, err := h.job()
	if err != nil {
		return err
	}
	removal := storeBeside(h.Client.Socket()).remove(job)
	ctx, cancel := context.WithTimeout(ctx, epilogPatience)
	defer cancel()
	released, err := h.Client.Release(ctx, api.ReleaseRequest{Job: job})
	if err != nil {
		err = fmt.Errorf("job %s: its leases, if any, are left to expire: %w", job, err)
	}
	for _, v := range released.Versions {
		name := v.Dataset
		if v.Version != "" {
			name += "@" + v.Version
		}
		h.Log(fmt.Sprintf("job %s: released %s: %s (hit_bytes=%d miss_bytes=%d)",
			job, text.Printable(name), v.Summary(), v.Traffic.HitBytes, v.Traffic.MissBytes))
	}
	return errors.Join(err, removal)
}
