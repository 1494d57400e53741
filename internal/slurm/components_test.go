package slurm

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/fault"
	"stagefs/internal/testkit/apitest"
)

// stagingDaemon stages anything but "private", and returns the releases so far as JOB/COMPONENT.
func stagingDaemon(t *testing.T) (socket string, releases func() []string) {
	d := apitest.New(t)
	apitest.Handle(d, api.RouteStage, func(_ apitest.Call, r api.StageRequest) (api.StatusList, error) {
		if r.Job != "17" {
			t.Errorf("the lease is job %s's", r.Job)
		}
		if r.Refs[0] == "private" {
			return api.StatusList{}, fault.Permission.Errorf("permission denied")
		}
		return api.StatusList{Versions: []api.Status{{Path: "/mnt/" + r.Refs[0], State: api.Ready}}}, nil
	})
	var mu sync.Mutex
	var seen []string
	apitest.Handle(d, api.RouteRelease, func(_ apitest.Call, r api.ReleaseRequest) (api.Released, error) {
		mu.Lock()
		defer mu.Unlock()
		seen = append(seen, r.Job+"/"+r.Component)
		return api.Released{}, nil
	})
	return d.Socket, func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(seen)
	}
}

// startComponent runs the prolog of a component of job 17.
func startComponent(t *testing.T, socket, id, comment string) *job {
	t.Helper()
	j := newJob(t, socket, comment)
	j.env["SLURM_JOB_ID"], j.env["SLURM_HET_JOB_ID"] = id, "17"
	if err := j.Prolog(t.Context(), 0); err != nil {
		t.Fatal(err)
	}
	return j
}

func wantTaskGets(t *testing.T, socket, step, want string) {
	t.Helper()
	task := newJob(t, socket, "")
	task.Step = func() string { return step }
	var out strings.Builder
	err := task.TaskProlog(t.Context(), &out)
	if err != nil || !strings.HasPrefix(out.String(), want) || want == "" && out.Len() > 0 {
		t.Errorf("a task of component %q got %q, %v; want %q", step, out.String(), err, want)
	}
}

func TestEachComponentGetsItsOwnPath(t *testing.T) {
	socket, _ := stagingDaemon(t)
	startComponent(t, socket, "18", "stagefs:b")
	wantTaskGets(t, socket, "", "export STAGEFS_PATH=/mnt/b\n")
	startComponent(t, socket, "17", "stagefs:a")
	startComponent(t, socket, "19", "")
	wantTaskGets(t, socket, "17", "export STAGEFS_PATH=/mnt/a\n")
	wantTaskGets(t, socket, "18", "export STAGEFS_PATH=/mnt/b\n")
	wantTaskGets(t, socket, "19", "")
	wantTaskGets(t, socket, "", "print stagefs: job 17: several components")
}

func TestTheLastComponentOnANodeReleases(t *testing.T) {
	socket, releases := stagingDaemon(t)
	leader, second := startComponent(t, socket, "17", "stagefs:a"), startComponent(t, socket, "18", "")
	if err := leader.Epilog(t.Context()); err != nil || len(releases()) > 0 {
		t.Fatalf("with a component left, the epilog released %q, %v", releases(), err)
	}
	if err := second.Epilog(t.Context()); err != nil || !slices.Equal(releases(), []string{"18/", "17/18"}) {
		t.Errorf("the last epilog released %q, %v", releases(), err)
	}
	wantTaskGets(t, socket, "17", "")
}

func TestComponentsOfAnotherJobAreIgnored(t *testing.T) {
	env := map[string]string{"SLURM_JOB_ID_HET_GROUP_0": "17", "SLURM_JOB_ID_HET_GROUP_1": "18"}
	for id, want := range map[string][]string{"17": {"17", "18"}, "30": nil, "": nil} {
		env["SLURM_JOB_ID"] = id
		if got := Components(func(name string) string { return env[name] }); !slices.Equal(got, want) {
			t.Errorf("job %q has the components %q", id, got)
		}
	}
}

func TestTheJobAndTheLogHearOfUnknownGroups(t *testing.T) {
	socket, _ := stagingDaemon(t)
	for _, ref := range []string{"public", "private"} {
		j := newJob(t, socket, "stagefs:"+ref)
		j.GroupsUnknown = func(context.Context, string) bool { return true }
		for _, told := range []string{j.start(0), strings.Join(j.log, "\n")} {
			if !strings.Contains(told, "supplementary groups") || !strings.Contains(told, "stagefs stage") {
				t.Errorf("%s: %q lacks the warning or its fix", ref, told)
			}
		}
	}
}
